"""Namespaces held by file descriptor. They have no name, so they end with this process."""

import contextlib
import ctypes
import os
import subprocess

CLONE_NEWNET = 0x40000000
ROOT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def _returning(kind):
    with open(f"/proc/thread-self/ns/{kind}") as original:
        try:
            yield
        finally:
            _checked(_libc.setns(original.fileno(), 0))


@contextlib.contextmanager
def children_in(process):
    """Processes that this thread starts are born in the process table of `process`, a folder of /proc."""
    with _returning("pid"), open(f"{process}/ns/pid") as namespace:
        _checked(_libc.setns(namespace.fileno(), 0))
        yield


def finish(process, check=True, input=None, timeout=120):
    """Wait for a Popen as subprocess.run does, but put the output in the error."""
    with process:
        try:
            stdout, stderr = process.communicate(input, timeout)
        except BaseException:
            process.kill()
            raise
    if check and process.returncode:
        raise AssertionError(f"{process.args} exited {process.returncode}\n{stdout}\n{stderr}")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class Network:
    """A new network namespace."""

    def __init__(self):
        with _returning("net"):
            _checked(_libc.unshare(CLONE_NEWNET))
            self._fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    @contextlib.contextmanager
    def joined(self):
        """This thread, and the threads and processes that it starts, use this network."""
        with _returning("net"):
            _checked(_libc.setns(self._fd, 0))
            yield

    def popen(self, *argv, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.joined():
            return subprocess.Popen(argv, env={"PATH": ROOT_PATH}, text=True, **pipes, **options)

    def run(self, *argv, **options):
        return finish(self.popen(*argv), **options)

    def close(self):
        os.close(self._fd)
