"""Process 1 of a host. Usage: init.py NAME FOLDER PATH_TO_EXPOSE...

It builds the host's view of the disk, starts sshd, prints its pid as seen from outside, and lives
until its standard input closes. So a host goes down with the tests, however they end.
"""

import ctypes
import os
import sys

READ_ONLY, REMOUNT, BIND = 1, 32, 4096
PRIVATE = {"/home": 0o755, "/run": 0o755, "/tmp": 0o1777, "/var/tmp": 0o1777, "/dev/shm": 0o1777}
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=0, options=""):
    if libc.mount(*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), target)


def hold(path):
    """A name for `path` that still works once a mount covers it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def bind(source, target):
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    mount(source, target, flags=BIND)


def is_closed(path):
    return os.path.isdir(path) and os.stat(path).st_mode & 0o005 != 0o005


def open_parts(path):
    """`path`, or its entries where only its owner may enter it."""
    if not is_closed(path):
        return [path] if os.path.exists(path) else []
    return [part for name in os.listdir(path) for part in open_parts(f"{path}/{name}")]


def cover_closed_parents(path):
    parts = path.split("/")
    for depth in range(2, len(parts)):
        if is_closed(parent := "/".join(parts[:depth])):
            mount("tmpfs", parent, "tmpfs", options="mode=755")


def boot(name, folder, *exposed):
    outside_pid = os.readlink("/proc/self")
    os.umask(0o022)
    libc.sethostname(name.encode(), len(name))
    mount("proc", "/proc", "proc")
    mount("sysfs", "/sys", "sysfs")
    folder = hold(folder)
    held = {part: hold(part) for path in sorted(exposed) for part in open_parts(path)}
    for path, mode in PRIVATE.items():
        mount("tmpfs", path, "tmpfs", options=f"mode={mode:o}")
    bind(folder, "/run/lab")
    bind("/run/lab/home", "/home/ops")
    # Each host has crontabs of its own, so that no test can reach this machine's.
    if os.path.isdir("/var/spool/cron"):
        bind("/run/lab/cron", "/var/spool/cron")
    for path, source in held.items():
        cover_closed_parents(path)
        bind(source, path)
        mount("", path, flags=REMOUNT | BIND | READ_ONLY)
    for entry in os.listdir("/run/lab/etc"):
        if os.path.exists(f"/etc/{entry}"):
            bind(f"/run/lab/etc/{entry}", f"/etc/{entry}")
    with open("/proc/sys/kernel/random/uuid") as fresh, open("/run/boot_id", "w") as boot_id:
        boot_id.write(fresh.read())
    bind("/run/boot_id", "/proc/sys/kernel/random/boot_id")
    os.mkdir("/run/sshd")
    os.chdir("/")
    # A shell that waits for `cat` also reaps every orphan, and is far smaller than Python.
    script = f"/usr/sbin/sshd -E /run/lab/sshd.log && echo {outside_pid} && cat; exit"
    os.execvp("env", ["env", "--default-signal", "sh", "-c", script])


if __name__ == "__main__":
    boot(*sys.argv[1:])
