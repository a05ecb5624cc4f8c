"""What the operator asks of an agent to test a tunnel: single logins as a relay would make them, or all of it."""

import contextlib
import getpass
import glob
import os
import select
import shutil
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..model.tunnel_plan import TunnelLink, TunnelNode, TunnelPlan
from ..network.facts import NetworkFacts, network_facts
from . import key_lines
from .listeners import listeners
from .ssh import Problem, SshProcess
from .tunnel import Tunnel

_WELCOME = b"."
_HEAD_START = 0.15
"""Seconds for which an address may leave the first packet unanswered before the next is tried as well."""
_LOGIN_SECONDS = 20.0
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
    with socket.create_server(("127.0.0.1", node.port)) as entry:
        try:
            key_lines.allow(node.public_key, node.port)
        except OSError as error:
            raise key_lines.unwritable(error) from None
        try:
            yield True
            entry.settimeout(0.1)
            while True:
                with contextlib.suppress(OSError), entry.accept()[0] as caller:
                    caller.sendall(_WELCOME)
                yield None
        finally:
            key_lines.revoke(node.public_key)


def hold(plan: TunnelPlan, node: str, run_key: str) -> Iterator[bool | None]:
    """Keep the node's end of a tunnel up until this stream is closed. Yields True once it has started."""
    with contextlib.closing(Tunnel(plan, node, run_key)) as tunnel:
        tunnel.start()
        yield True
        while True:
            time.sleep(0.1)
            yield None


class _Login:
    def __init__(self, link: TunnelLink, server: TunnelNode, run_key: str) -> None:
        self._link, self._ssh = link, SshProcess(link, server, run_key, ["-v", _QUICK_KEY_EXCHANGE])
        self._started = time.monotonic()
        self._calling_since: float | None = None
        self.unanswered = 0.0
        """For how many seconds ssh's first packet has had no answer. A busy machine does not lengthen it."""

    def result(self, patience: float) -> LoginResult | None:
        """None while it is still under way."""
        readable = select.poll()
        readable.register(self._ssh.connection, select.POLLIN)
        if readable.poll(0):
            with contextlib.suppress(OSError):
                if self._ssh.connection.recv(1) == _WELCOME:
                    self.close()
                    return LoginResult(self._link)
            return LoginResult(self._link, *self._ssh.close())
        now = time.monotonic()
        self._calling_since = (self._calling_since or now) if self._is_calling() else None
        self.unanswered = now - (self._calling_since or now)
        if self.unanswered < patience and now - self._started < _LOGIN_SECONDS:
            return None
        self.close()
        return LoginResult(self._link, "no answer", f"no answer in {now - self._started:.0f} s")

    def _is_calling(self) -> bool:
        said = self._ssh.said()
        return "Connecting to " in said and "Connection established" not in said

    def close(self) -> None:
        self._ssh.close()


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
                        if result.problem in (None, "key refused", "forwarding refused"):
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
