"""What the operator asks of an agent to test a tunnel: single logins as a relay would make them, or all of it."""

import contextlib
import getpass
import glob
import hashlib
import os
import random
import secrets
import select
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..model.tunnel_plan import TunnelLink, TunnelNode, TunnelPlan
from ..network.facts import NetworkFacts, network_facts
from . import key_lines, streams
from .ssh import Problem, SshProcess
from .streams import listeners
from .tunnel import Tunnel

_WELCOME = b"."
_HEAD_START = 0.15
"""Seconds for which an address may leave the first packet unanswered before the next is tried as well."""
_LOGIN_SECONDS = 20.0
_PAUSES_AFTER_DROP = (0.2, 0.5, 1.0, 2.0, 3.0)
_OWN_COMMAND = "rankdeck-has-no-shell"
_SERVERS_AT_ONCE = 16
_QUICK_KEY_EXCHANGE = "-oKexAlgorithms=-sntrup*"
"""That one takes most of a login's time. It protects recorded traffic, and a trial has none."""


@dataclass(frozen=True)
class TunnelFacts:
    """`sshd_port` is where this login came in. `host_keys` are the machine's own, for a node that needs no login."""

    network: NetworkFacts
    user: str
    has_client: bool
    taken_ports: tuple[int, ...]
    sshd_port: int | None
    host_keys: tuple[str, ...]


@dataclass(frozen=True)
class LoginResult:
    """`problem` is None where the login worked, and `detail` is what ssh said."""

    link: TunnelLink
    problem: Problem | None = None
    detail: str = ""


def tunnel_facts() -> TunnelFacts:
    user, host_keys = "", []
    with contextlib.suppress(KeyError, OSError):
        user = getpass.getuser()
    for path in sorted(glob.glob("/etc/ssh/ssh_host_*_key.pub")):
        with contextlib.suppress(OSError):
            host_keys.append(" ".join(Path(path).read_text(errors="replace").split()[:2]))
    port = os.environ.get("SSH_CONNECTION", "").rpartition(" ")[2]
    return TunnelFacts(
        network=network_facts(with_listening=False),
        user=user,
        has_client=bool(shutil.which("ssh")),
        taken_ports=tuple({port for _, port in listeners()}),
        sshd_port=int(port) if port.isdecimal() else None,
        host_keys=tuple(host_keys),
    )


def admit(node: TunnelNode) -> Iterator[bool | None]:
    """Stand in for the node's relay until this stream is closed. Yields True once peers may log in."""
    with socket.create_server((node.entry, node.port)) as entry, contextlib.ExitStack() as undo:
        _canary(node).touch(mode=0o600, exist_ok=False)
        undo.callback(_canary(node).unlink, missing_ok=True)
        key_lines.allow(node, command=f"echo {_OWN_COMMAND}")
        undo.callback(key_lines.revoke, node.public_key)
        yield True
        entry.settimeout(0.1)
        while True:
            with contextlib.suppress(OSError):
                streams.in_thread(_welcome, entry.accept()[0])
            yield None


def _welcome(caller: socket.socket) -> None:
    """Stay until the caller hangs up, as its login ends with this connection."""
    with caller:
        caller.settimeout(_LOGIN_SECONDS)
        caller.sendall(_WELCOME)
        caller.recv(1)


def _canary(node: TunnelNode) -> Path:
    """A file on that node which its key must not be able to replace."""
    return Path(f"/tmp/rankdeck-{hashlib.sha256(node.public_key.encode()).hexdigest()[:24]}")


def hold(plan: TunnelPlan, node: str, run_key: str) -> Iterator[bool | None]:
    """Keep the node's end of a tunnel up until this stream is closed. Yields True once it has started."""
    with contextlib.closing(Tunnel(plan, node, run_key)) as tunnel:
        tunnel.start()
        yield True
        while True:
            time.sleep(0.1)
            yield None


class _Login:
    """Logs in, and once that works, tries what the key must not be able to do. sshd's settings can outrank its line."""

    def __init__(self, link: TunnelLink, server: TunnelNode, run_key: str) -> None:
        self._link, self._server, self._run_key = link, server, run_key
        self._control = f"/tmp/rankdeck-{secrets.token_hex(12)}"
        self._ssh: SshProcess | None = None
        self._probes: list[subprocess.Popen[bytes]] = []
        self._pauses, self._started = list(_PAUSES_AFTER_DROP), time.monotonic()
        self._calling_since: float | None = None
        self.unanswered = 0.0
        """For how many seconds ssh's first packet has had no answer. A busy machine does not lengthen it."""

    def result(self, patience: float) -> LoginResult | None:
        """None while it is still under way."""
        now = time.monotonic()
        if self._probes:
            return self._verdict(now)
        if now < self._started:
            return None
        if not self._ssh:
            options = ["-v", _QUICK_KEY_EXCHANGE, "-M", "-S", self._control]
            self._ssh = SshProcess(self._link, self._server, self._run_key, options)
        readable = select.poll()
        readable.register(self._ssh.connection, select.POLLIN)
        if readable.poll(0):
            return self._answer(self._ssh, now)
        said = self._ssh.said()
        is_calling = "Connecting to " in said and "Connection established" not in said
        self._calling_since = (self._calling_since or now) if is_calling else None
        self.unanswered = now - (self._calling_since or now)
        if self.unanswered < patience and now - self._started < _LOGIN_SECONDS:
            return None
        self.close()
        return LoginResult(self._link, "no answer", f"no answer in {now - self._started:.0f} s")

    def _answer(self, ssh: SshProcess, now: float) -> LoginResult | None:
        with contextlib.suppress(OSError):
            if ssh.connection.recv(1) == _WELCOME:
                forward = f"{_canary(self._server)}:/dev/null"
                self._probes = [self._probe("-O", "forward", "-R", forward, "peer"), self._probe("peer", "true")]
                return None
        problem, words = self.close()
        if problem != "dropped" or not self._pauses:
            return LoginResult(self._link, problem, words)
        self._started = now + self._pauses.pop(0) * random.uniform(1, 1.5)
        # An address that only hangs up must not hold up the next one.
        self.unanswered = _HEAD_START
        return None

    def _probe(self, *words: str) -> "subprocess.Popen[bytes]":
        """Ask over the login that is open. The ProxyCommand keeps ssh from making a new one."""
        argv = ["ssh", "-F", "/dev/null", "-S", self._control, "-oProxyCommand=false", *words]
        return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def _verdict(self, now: float) -> LoginResult | None:
        if any(probe.poll() is None for probe in self._probes) and now - self._started < _LOGIN_SECONDS:
            return None
        forwarding, session = self._probes
        assert session.stdout
        os.set_blocking(session.stdout.fileno(), False)
        said = (session.stdout.read() or b"").decode(errors="replace")
        too_wide = ["it replaced a file with a socket"] if forwarding.returncode == 0 else []
        if _OWN_COMMAND not in said and "open refused" not in said:
            too_wide.append(f"sshd ran another command than the key's own, which printed {said[-200:]!r}")
        self.close()
        return LoginResult(self._link, "key too wide" if too_wide else None, "; ".join(too_wide))

    def close(self) -> tuple[Problem, str]:
        """End the login. Returns what went wrong according to ssh, and its own words."""
        ssh, self._ssh = self._ssh, None
        outcome: tuple[Problem, str] = ssh.close() if ssh else ("other", "")
        while self._probes:
            with self._probes.pop() as probe:
                probe.kill()
        Path(self._control).unlink(missing_ok=True)
        return outcome


def try_logins(
    links: list[TunnelLink], servers: list[TunnelNode], run_key: str, patience: float
) -> Iterator[LoginResult | None]:
    """Try each server's `links` in their order, until one works. `patience` is the seconds to wait for an answer."""
    by_name = {server.name: server for server in servers}
    waiting = {name: [link for link in links if link.server == name] for name in by_name}
    running: dict[str, list[_Login]] = {name: [] for name in by_name}
    try:
        while busy := [name for name in by_name if waiting[name] or running[name]][:_SERVERS_AT_ONCE]:
            for name in busy:
                if waiting[name] and all(login.unanswered >= _HEAD_START for login in running[name]):
                    running[name].append(_Login(waiting[name].pop(0), by_name[name], run_key))
                for login in list(running[name]):
                    if login in running[name] and (result := login.result(patience)):
                        running[name].remove(login)
                        # Where sshd itself said no, another address would only add a failed login to its count.
                        if result.problem in (None, "key refused", "key too wide", "forwarding refused"):
                            waiting[name].clear()
                            _close_all(running[name])
                        yield result
            time.sleep(0.01)
            yield None
    finally:
        for logins in running.values():
            _close_all(logins)


def _close_all(logins: list[_Login]) -> None:
    while logins:
        logins.pop().close()
