"""One test host, set up as Debian sets a desktop up."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from . import nvml
from .limits import Limits
from .namespaces import ROOT_PATH, Network, children_in, finish
from .waiting import wait_until

UID = 4242
HOME = "/home/ops"
LOGIN = {
    "HOME": HOME,
    "USER": "ops",
    "LOGNAME": "ops",
    "SHELL": "/bin/bash",
    "LANG": "C.UTF-8",
    "TERM": "xterm-256color",
    "PATH": "/usr/local/bin:/usr/bin:/bin",
}
SSHD_CONFIG = (
    "HostKey /etc/ssh/ssh_host_ed25519_key",
    "PasswordAuthentication no",
    "KbdInteractiveAuthentication no",
    "PermitUserEnvironment yes",
    "PidFile /run/sshd.pid",
    "Subsystem sftp internal-sftp",
)


def make_key(path, kind="ed25519", passphrase=""):
    """Write a key pair and return the public half."""
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


class Host:
    def __init__(self, lab, name, address):
        self.name = name
        self.address = address
        self.folder = lab.folder / name
        self.home = self.folder / "home"
        self.etc = self.folder / "etc"
        self.sshd_log = self.folder / "sshd.log"
        self.network = Network()
        self.port = f"to-{name}"
        self._lab = lab
        self._limits = Limits(f"{lab.folder.name}-{name}", self._pids, lab.remove_at_end)
        self._machine = None
        self._init_folder = None
        self._visitors = []
        self._environment = {}
        self._login = LOGIN

    @property
    def _init(self):
        """The /proc folder of the host's process 1. It is held open, as the bare pid may pass to a stranger."""
        return f"/proc/{os.getpid()}/fd/{self._init_folder}"

    def __repr__(self):
        return f"<Host {self.name}>"

    def install(self, authorized_key):
        """Write the host's disk and give its network card an address."""
        (self.etc / "ssh").mkdir(parents=True)
        self.folder.chmod(0o755)
        (self.folder / "cron/crontabs").mkdir(parents=True)
        (self.folder / "cron/crontabs").chmod(0o1733)
        self.host_key = make_key(self.etc / "ssh/ssh_host_ed25519_key")
        sshd_user = next(u for u in Path("/etc/passwd").read_text().splitlines() if u.startswith("sshd:"))
        files = {
            "hostname": self.name,
            "hosts": f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n::1 localhost",
            "machine-id": uuid.uuid4().hex,
            "nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files",
            "passwd": f"root:x:0:0::/root:/bin/bash\n{sshd_user}\nops:x:{UID}:{UID}::{HOME}:/bin/bash",
            "group": f"root:x:0:\ntty:x:5:\nops:x:{UID}:",
            "shadow": "root:*:::::::\nops:*:::::::",
            "ssh/sshd_config": "\n".join(SSHD_CONFIG),
        }
        for name, text in files.items():
            (self.etc / name).write_text(text + "\n")
            (self.etc / name).chmod(0o644)
        self.write(".ssh/authorized_keys", authorized_key + "\n")
        for name in (".bashrc", ".profile"):
            self.write(name, Path("/etc/skel", name).read_text())
        wiring = f"link set lo up\naddress add {self.address}/24 dev eth0\nlink set eth0 up\n"
        self.network.run("ip", "-batch", "-", input=wiring)

    def write(self, relative_path, text, mode=0o644):
        """Write a file of the user's, under the home folder. Returns its path from outside."""
        path = self.home / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        path.chmod(mode)
        for part in (path, *path.parents):
            if part.is_relative_to(self.home):
                os.chown(part, UID, UID)
        return path

    def popen(self, *argv, env=None, cwd=None, as_root=False, **options):
        """Start a command as the user. The Popen's pid is the command's own, so signals reach it."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        options = {**pipes, "text": True, "start_new_session": True, **options}
        if options["text"]:
            options.setdefault("errors", "replace")
        user = [] if as_root else [f"--setuid={UID}", f"--setgid={UID}"]
        login = {"PATH": ROOT_PATH} if as_root else {**self._login, **self._environment}
        kinds = {"mount": "mnt", "uts": "uts", "ipc": "ipc", "net": "net"}
        namespaces = [f"--{flag}={self._init}/ns/{kind}" for flag, kind in kinds.items()]
        enter = [shutil.which("nsenter"), *namespaces, *user]
        settle = ["/usr/bin/env", "--default-signal", f"--chdir={cwd or self._login['HOME']}"]
        command = [*self._limits.joining(), *enter, *settle, *map(str, argv)]
        with children_in(self._init):
            process = subprocess.Popen(command, env={**login, **(env or {})}, **options)
        self._visitors.append(process)
        return process

    def run(self, *argv, check=True, input=None, timeout=120, **options):
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        process = self.popen(*argv, **{"stdin": stdin, "stderr": subprocess.PIPE, **options})
        return finish(process, check, input, timeout)

    def root(self, *argv, **options):
        """Run as root. What it mounts is seen by this host only."""
        return self.run(*argv, **{"as_root": True, "cwd": "/", **options})

    def inside(self, path):
        """The path from outside to an absolute path in the running host, such as its /tmp."""
        return Path(f"{self._init}/root{path}")

    def processes(self):
        """The user's live processes, without sshd's.

        Any of them may end at once, and its methods then raise. So read its name, cmdline and environ from `info`.
        """
        found = []
        for pid in self._pids():
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                if process.uids().real != UID:
                    continue
                process.info = process.as_dict(["name", "cmdline", "environ"], ad_value="")
                if not process.info["name"].startswith("sshd") and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def _pids(self):
        try:
            table = os.readlink(f"{self._init}/ns/pid")
        except OSError:
            return []
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/pid") == table:
                    found.append(pid)
        return found

    def boot(self):
        unshare = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]
        init = [sys.executable, "-I", "-S", Path(__file__).with_name("init.py"), self.name, self.folder]
        command = [*self._limits.joining(), *unshare, *init, *self._lab.exposed]
        self._machine = self.network.popen(*command, start_new_session=True)
        pid = self._machine.stdout.readline()
        assert pid, f"{self.name} did not boot: {self._machine.stderr.read()}"
        self._init_folder = os.open(f"/proc/{int(pid)}", os.O_RDONLY)
        if f"PPid:\t{self._machine.pid}\n" not in Path(self._init, "status").read_text():
            self._forget_init()
            raise AssertionError(f"{self.name} went down as it booted")
        self._await_sshd()

    def _await_sshd(self):
        pid_file = self.inside("/run/sshd.pid")
        wait_until(lambda: pid_file.exists() and pid_file.read_text(), what=f"sshd on {self.name}")

    def halt(self):
        if self._machine is None:
            return
        if self._init_folder is not None:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._init_folder, signal.SIGKILL)
        self._limits.thaw()
        # The kernel keeps process 1 until the processes that we started in the host are reaped.
        for process in self._visitors:
            process.wait()
        self._machine.communicate()
        self._machine, self._visitors = None, []
        self._forget_init()

    def _forget_init(self):
        if self._init_folder is not None:
            os.close(self._init_folder)
            self._init_folder = None

    def power_off(self):
        """Peers hear nothing, not even a reset. The home folder is kept."""
        self.cut()
        self.halt()

    def power_on(self):
        self.boot()
        self.mend()

    def cut(self):
        self._lab.switch("ip", "link", "set", self.port, "nomaster")

    def mend(self):
        self._lab.switch("ip", "link", "set", self.port, "master", "br0")

    def rate(self, rate):
        """Limit the link in both directions, as in "100mbit". None lifts the limit."""
        for run, device in ((self._lab.switch, self.port), (self.network.run, "eth0")):
            if rate is None:
                run("tc", "qdisc", "delete", "dev", device, "root", check=False)
            else:
                bucket = ["tbf", "rate", rate, "burst", "256k", "latency", "50ms"]
                run("tc", "qdisc", "replace", "dev", device, "root", *bucket)

    def firewall(self, ruleset):
        """Replace the nftables rules. An empty text removes them."""
        self.network.run("nft", "-f", "-", input=f"flush ruleset\n{ruleset}\n")

    def cpu_quota(self, cores):
        self._limits.cpu(cores)

    def memory_limit(self, size):
        self._limits.memory(size)

    def freeze(self):
        self._limits.freeze()

    def thaw(self):
        self._limits.thaw()

    def sshd(self, *lines):
        """Restart sshd with these lines ahead of the usual ones. Open connections stay."""
        (self.etc / "ssh/sshd_config").write_text("\n".join([*lines, *SSHD_CONFIG, ""]))
        self.root("sh", "-c", "read pid </run/sshd.pid && rm /run/sshd.pid && kill -HUP $pid")
        self._await_sshd()

    def start_cron(self):
        """Start cron as a boot would, without this machine's own jobs. The first start runs the `@reboot` lines."""
        script = """
            printf '%s required pam_permit.so\\n' auth account session >/run/cron.pam
            mount --bind /run/cron.pam /etc/pam.d/cron
            mount --bind /dev/null /etc/crontab
            mount -t tmpfs none /etc/cron.d
            cron </dev/null >/dev/null 2>&1
        """
        self.root("sh", "-ec", script)

    def password(self, password):
        """Set the user's password. `sshd("PasswordAuthentication yes")` lets it in."""
        hashed = self.root("openssl", "passwd", "-6", "-stdin", input=password).stdout.strip()
        (self.etc / "shadow").write_text(f"root:*:::::::\nops:{hashed}:::::::\n")

    def rename_user(self, name):
        """From now until the host halts, the user is `name`, with the same files in /home/NAME."""
        home = f"/home/{name}"
        for path in (self.etc / file for file in ("passwd", "group", "shadow")):
            path.write_text(path.read_text().replace("\nops:", f"\n{name}:").replace(HOME, home))
        self.root("sh", "-ec", 'mkdir "$2"; mount --bind "$1" "$2"; umount -l "$1"; rmdir "$1"', "sh", HOME, home)
        self._login = {**LOGIN, "HOME": home, "USER": name, "LOGNAME": name}

    def login_shell(self, shell):
        passwd = self.etc / "passwd"
        passwd.write_text(f"{passwd.read_text().rpartition(':')[0]}:{shell}\n")

    def gpus(self, profile):
        """From now on, logins and commands here load the stand-in NVML library."""
        shutil.copy(nvml.library(), self.folder)
        self._environment = nvml.environment(profile, "/run/lab/gpu-state", self.name, "/run/lab")
        self.write(".ssh/environment", "".join(f"{k}={v}\n" for k, v in self._environment.items()))

    def gpu_state(self, **state):
        """See nvml.write_state. Pids are those inside the host."""
        nvml.write_state(self.folder / "gpu-state", **state)
