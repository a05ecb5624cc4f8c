"""Opens SSH connections, and holds what they share: jump hosts, answers and recent failures."""

import asyncio
import time
import weakref
from collections import defaultdict
from collections.abc import Hashable

from asyncssh import SSHClientConnection, SSHKey

from ...config.target import parse_target
from ..link import Link, NodeDown, Prompter
from .connection import SshLink
from .handshake import handshake
from .known_hosts import KnownHosts, describe
from .login import Login
from .questions import Questions
from .settings import Settings, settings_for

Route = tuple[Settings, ...]
"""The jump hosts in order, then the host itself."""

# sshd adds 5 s of penalty for each failed login, and blocks an address that gathers 15 s.
LOGIN_PAUSE = 10.0
# sshd's MaxStartups drops connections once ten are waiting to log in.
_LOGINS_AT_ONCE = 6
_MAX_JUMPS = 8


async def _route_to(settings: Settings, depth: int = 0) -> Route:
    if not settings.jumps:
        return (settings,)
    if depth > _MAX_JUMPS:
        message = f"ProxyJump goes round in a loop at {settings.alias}."
        raise NodeDown("ssh config", message, "Give the jump host `ProxyJump none` in ~/.ssh/config.")
    # As in ssh, only the first jump host of a list is reached by its own ProxyJump.
    first, *others = [await settings_for(jump) for jump in settings.jumps]
    return (*await _route_to(first, depth + 1), *others, settings)


def _machine(route: Route) -> Hashable:
    return tuple((hop.place, hop.proxy_command) for hop in route)


def _is_usable(opening: "asyncio.Task[tuple[SSHClientConnection, Login]]") -> bool:
    if not opening.done():
        return True
    return not (opening.cancelled() or opening.exception() or opening.result()[0].is_closed())


def _is_bad_certificate(failure: NodeDown, login: Login) -> bool:
    """Whether the host's certificate was refused.

    Expired, for another name or by another authority. ssh then judges the plain key, and asyncssh does not.
    """
    was_certified = bool(login.trust.authorities) and login.new_host_key is None
    return failure.reason == "host key" and was_certified and "is revoked" not in failure.message


class SshDialer:
    """Opens SSH links. With no prompter it never asks: it fails, and names the fix."""

    def __init__(self, prompter: Prompter | None) -> None:
        self._questions = Questions(prompter)
        self._known_hosts = KnownHosts()
        self._jumps: dict[Route, asyncio.Task[tuple[SSHClientConnection, Login]]] = {}
        self._connections: weakref.WeakSet[SSHClientConnection] = weakref.WeakSet()
        self._slots: dict[Hashable, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LOGINS_AT_ONCE))
        self._failures: dict[Route, tuple[float, NodeDown]] = {}
        self._used_password: dict[str, bool] = {}
        self._nodes: dict[str, Settings] = {}

    async def connect(self, host: str, identity_file: str | None = None, node: str | None = None) -> Link:
        """Log in to `host`, which messages about other hosts call `node`. Raises NodeDown."""
        try:
            target = parse_target(host)
        except ValueError as error:
            raise NodeDown("name", f"{error}.", "Correct the node's host.") from None
        route = await _route_to(await settings_for(target, identity_file))
        self._nodes[node or host] = route[-1]
        connection, login = await self._open(route)
        self._used_password[host] = login.used_password
        return SshLink(connection, is_direct=len(route) == 1 and not route[0].proxy_command)

    def used_password(self, host: str) -> bool:
        """Whether the last login to `host` took a password."""
        return self._used_password.get(host, False)

    def forget_refusals(self) -> None:
        """Ask again what the user declined, and retry failed logins at once."""
        self._questions.forget_refusals()
        self._failures.clear()

    def close(self) -> None:
        """End every connection, and forget passwords and unlocked keys."""
        self._questions.close()
        for opening in self._jumps.values():
            opening.cancel()
        self._jumps.clear()
        for connection in list(self._connections):
            connection.close()

    async def _jump_host(self, route: Route) -> SSHClientConnection:
        if route not in self._jumps or not _is_usable(self._jumps[route]):
            self._jumps[route] = asyncio.ensure_future(self._open(route))
            # Everyone who waits for it may be gone by the time that it fails.
            self._jumps[route].add_done_callback(_is_usable)
        try:
            return (await asyncio.shield(self._jumps[route]))[0]
        except NodeDown as down:
            raise NodeDown(down.reason, f"Jump host {route[-1].alias}: {down.message}", down.fix) from None

    async def _open(self, route: Route) -> tuple[SSHClientConnection, Login]:
        settings, machine = route[-1], _machine(route)
        takes_certificate = True
        while True:
            jump = await self._jump_host(route[:-1]) if len(route) > 1 else None
            async with self._slots[machine]:
                self._raise_recent_failure(route)
                trust = self._known_hosts.look_up(settings)
                if not takes_certificate:
                    trust.authorities.clear()
                login = Login(settings, trust, self._questions, machine)
                try:
                    connection = await handshake(login, jump)
                except NodeDown as down:
                    failure = down
                else:
                    self._adopt(connection, login)
                    return connection, login
            if _is_bad_certificate(failure, login):
                takes_certificate = False
                continue
            try:
                await self._recover(failure, login)
            except NodeDown as down:
                if down.reason == "login":
                    self._failures[route] = (time.monotonic() + LOGIN_PAUSE, down)
                raise

    def _raise_recent_failure(self, route: Route) -> None:
        if (recent := self._failures.get(route)) and time.monotonic() < recent[0]:
            raise NodeDown(recent[1].reason, recent[1].message, recent[1].fix)

    def _adopt(self, connection: SSHClientConnection, login: Login) -> None:
        self._connections.add(connection)
        if login.new_host_key:
            try:
                self._known_hosts.add(login.settings, login.new_host_key)
            except NodeDown:
                connection.close()
                raise

    async def _recover(self, failure: NodeDown, login: Login) -> None:
        """Ask the user what may mend `failure`, and return if another try is worthwhile. Else raise it."""
        if failure.reason == "host key" and login.new_host_key:
            if login.trust.is_known:
                raise self._known_hosts.mix_up(login.trust, login.new_host_key, self._nodes) or failure
            await self._ask_to_trust(login, login.new_host_key)
        elif login.deadline.is_waiting_for_user and failure.reason == "lost":
            # sshd waits only two minutes for a login. The answer is kept for the next one.
            await self._questions.all_answered()
        else:
            raise failure

    async def _ask_to_trust(self, login: Login, key: SSHKey) -> None:
        settings, name = login.settings, login.trust.name
        label = settings.place if settings.alias == settings.hostname else f"{settings.alias} ({settings.place})"
        message = f"The host key of {label} is not known: {describe(key)}."
        if settings.checking == "yes":
            file = settings.new_keys_file or "a known_hosts file"
            raise NodeDown("host key", message, f"StrictHostKeyChecking is on, so add the key to {file}.")
        topic = (name, key.public_data)
        if not login.can_ask or not await self._questions.ask(topic, lambda p: p.trust(label, describe(key))):
            raise NodeDown("host key", message, f"Check it and accept it once: {settings.command('ssh')}")
        self._known_hosts.add(settings, key)
