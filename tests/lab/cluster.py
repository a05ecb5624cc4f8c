"""A set of hosts on one switch, and the operator's host beside them."""

import compileall
import contextlib
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from .host import HOME, Host, make_key
from .namespaces import ROOT_PATH, Network

CHECKOUT = Path(__file__).parents[2]
PROGRAMS = ("ip", "nft", "nsenter", "ssh", "ssh-keygen", "sshd", "tc", "unshare")
# Collects cgroup paths until its input closes, which also happens when the tests are killed.
JANITOR = """
groups=$(cat)
for group in $groups; do echo THAWED >$group/freezer.state; done
for group in $groups; do
  for try in $(seq 100); do [ -d $group ] || break; rmdir $group || sleep 0.1; done
done
rm -rf "$1" || { sleep 1; rm -rf "$1"; }
"""


@functools.cache
def missing_requirement():
    """Why no lab can be made here, or None."""
    if os.geteuid() != 0:
        return "test hosts need root"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=ROOT_PATH)]:
        return f"test hosts need {', '.join(missing)}: install the packages in tests/packages.txt"
    try:
        Network().close()
    except OSError as error:
        return f"test hosts need network namespaces: {error}"
    return None


@functools.cache
def _compile_product():
    """Hosts cannot write to the checkout, and would compile it anew for every command."""
    for package in ("runner", "tui"):
        compileall.compile_dir(CHECKOUT / package, quiet=2)


def _make_training_python(folder):
    """A venv that borrows this one's packages. Their .pth files, and so rankdeck, are not loaded."""
    base = Path(sys.executable).resolve()
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    packages.mkdir(parents=True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    (folder / "pyvenv.cfg").write_text(f"home = {base.parent}\ninclude-system-site-packages = false\n")
    python = folder / "bin/python"
    python.parent.mkdir()
    python.symlink_to(base)
    python.with_name("python3").symlink_to(base)
    torchrun = python.with_name("torchrun")
    main = "from torch.distributed.run import main\nif __name__ == '__main__':\n    main()\n"
    torchrun.write_text(f"#!{python}\n{main}")
    torchrun.chmod(0o755)
    return str(python)


class Lab:
    """Hosts n1..nN and `op`. Paths in `expose` are visible in all of them, read-only."""

    def __init__(self, count=3, expose=()):
        self._count = count
        self._expose = expose
        self._cleanup = contextlib.ExitStack()
        self.operator_python = sys.executable

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def __getitem__(self, name):
        return {host.name: host for host in (self.operator, *self.hosts)}[name]

    def _build(self):
        _compile_product()
        self.folder = Path(tempfile.mkdtemp(prefix="rankdeck-lab-", dir="/var/tmp"))
        self._janitor = subprocess.Popen(
            ["sh", "-c", JANITOR, "janitor", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._cleanup.callback(self._janitor.communicate)
        self.python = _make_training_python(self.folder / "venv")
        self.exposed = self._paths_to_expose()
        self._switch = Network()
        self._cleanup.callback(self._switch.close)
        self.operator = self._add_host("op", 2)
        self.hosts = [self._add_host(f"n{number}", 10 + number) for number in range(1, self._count + 1)]
        everyone = [self.operator, *self.hosts]
        wiring = ["link add br0 type bridge", "link set br0 up"]
        for host in everyone:
            wiring.append(f"link add {host.port} type veth peer name eth0 netns {host.network.path}")
            wiring.append(f"link set {host.port} master br0 up")
        self.switch("ip", "-batch", "-", input="\n".join(wiring) + "\n")
        public_key = make_key(self.folder / "key")

        def start(host):
            host.install(public_key)
            host.boot()

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(start, everyone))
        self.operator.write(".ssh/id_ed25519", (self.folder / "key").read_text(), 0o600)
        self.operator.write(".ssh/id_ed25519.pub", public_key + "\n")
        aliases = (f"Host {host.name}\n  HostName {host.address}\n  User ops\n" for host in everyone)
        self.operator.write(".ssh/config", "".join(aliases))
        self.operator.write(".ssh/known_hosts", "".join(f"{h.address} {h.host_key}\n" for h in everyone))

    def _add_host(self, name, number):
        host = Host(self, name, f"10.77.0.{number}")
        self._cleanup.callback(host.network.close)
        self._cleanup.callback(host.halt)
        return host

    def _paths_to_expose(self):
        python = Path(sys.executable)
        paths = [CHECKOUT, sys.prefix, sys.base_prefix, self.folder / "venv", *self._expose]
        while python.is_symlink():
            python = python.parent / python.readlink()
            paths.append(python.parents[1])
        spellings = {spell(path) for path in paths for spell in (os.path.abspath, os.path.realpath)}
        return sorted(spellings - {"/", "/usr", "/usr/local", "/etc"})

    def remove_at_end(self, cgroup):
        os.write(self._janitor.stdin.fileno(), f"{cgroup}\n".encode())

    def switch(self, *argv, **options):
        """Run as root in the switch's network: bridge br0, with a port to-NAME for each host."""
        return self._switch.run(*argv, **options)

    def switch_process(self, *argv, **options):
        return self._switch.popen(*argv, **options)

    def project(self, files):
        """Write ~/project on the operator's host. Returns its path from outside."""
        for name, text in files.items():
            self.operator.write(f"project/{name}", text)
        return self.operator.home / "project"

    def rankdeck(self, *argv, check=False, **options):
        return self.operator.run(self._command, *argv, check=check, **{"cwd": self._workdir, **options})

    def rankdeck_process(self, *argv, **options):
        """Standard error is merged into `stdout` unless `stderr` is given."""
        return self.operator.popen(self._command, *argv, **{"cwd": self._workdir, **options})

    @property
    def _command(self):
        return Path(sysconfig.get_path("scripts"), "rankdeck")

    @property
    def _workdir(self):
        return f"{HOME}/project" if (self.operator.home / "project").is_dir() else HOME

    @contextlib.contextmanager
    def as_operator(self):
        """This thread joins the operator's network, and HOME is the operator's."""
        login = {"HOME": str(self.operator.home), "USER": "ops", "LOGNAME": "ops"}
        with self.operator.network.joined(), mock.patch.dict(os.environ, login):
            os.environ.pop("SSH_AUTH_SOCK", None)
            yield
