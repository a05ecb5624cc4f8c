"""The end of a link that logs in, and does so again after each drop."""

import contextlib
import os
import random
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, repeat

from ..model.tunnel_plan import TunnelLink, TunnelNode
from . import streams
from .lanes import URGENT, Greeting, Lane, entry_token
from .neighbour import Neighbour
from .ssh import Problem, SshProcess

_LOGIN_SECONDS = 30.0
_CONNECT_SECONDS = 5
_PAUSES = (0.05, 0.25, 0.5, 1.0)
_PAUSES_AFTER_REFUSAL = (1.5, 4.0, 10.0, 30.0, 120.0, 300.0)
"""sshd and fail2ban block an address whose logins keep failing, and would lock the user out too.

OpenSSH 9.8 and later count 5 s for each refusal, let that run down, and block at 15 s. These pauses stay below 10 s.
"""
_PAUSE_AFTER_LEAVING = 5.0
_REFUSALS = ("key refused", "wrong host", "forwarding refused")


class LaneClient:
    """Keeps one lane up. `report` is told why the lane is down, and "" when it is up again."""

    def __init__(
        self,
        neighbour: Neighbour,
        link: TunnelLink,
        server: TunnelNode,
        run_key: str,
        lane: int,
        report: Callable[[str], None],
    ) -> None:
        self._neighbour, self._link, self._server = neighbour, link, server
        self._run_key, self._report = run_key, report
        self._greeting = Greeting(entry_token(run_key), link.client, lane, "control")
        self._logins = 0

    def run(self) -> None:
        """Never returns: even a keeper that has ended may be replaced."""
        pauses, long_pauses = _endless(_PAUSES), _endless(_PAUSES_AFTER_REFUSAL)
        while True:
            # One lane finds out whether logins work, so that a refusal counts only once against this address.
            if self._greeting.lane != URGENT:
                self._await_urgent_lane()
            before = self._logins
            problem, words = self._through_ssh() if self._link.ip else self._on_this_machine()
            if self._logins > before:
                pauses, long_pauses = _endless(_PAUSES), _endless(_PAUSES_AFTER_REFUSAL)
            elif problem == "no relay" and self._logins:
                # A keeper holds its relay's port for as long as it lives.
                self._neighbour.has_left = True
            elif problem != "no relay" and not self._neighbour.has_left:
                self._report(words or "the relay there does not answer")
            pause = next(long_pauses if problem in _REFUSALS else pauses)
            if self._neighbour.has_left:
                self._report("")
                pause = max(pause, _PAUSE_AFTER_LEAVING)
            time.sleep(pause * random.uniform(1, 1.3))

    def _await_urgent_lane(self) -> None:
        while not self._neighbour.lane(URGENT):
            self._report("")
            self._neighbour.lane_began.wait(1)
            self._neighbour.lane_began.clear()

    def _on_this_machine(self) -> tuple[Problem, str]:
        entry = (self._server.entry, self._server.port)
        try:
            with socket.create_connection(entry) as control:
                self._greet(control)
                self._carry(control, socket.AF_INET, entry)
        except OSError as error:
            return "no relay" if isinstance(error, ConnectionRefusedError) else "other", str(error)
        return "other", ""

    def _through_ssh(self) -> tuple[Problem, str]:
        path = f"/tmp/rankdeck-{secrets.token_hex(12)}"
        # ssh would mark its packets as bulk traffic, which Wi-Fi sends last.
        options = ["-oIPQoS=none", f"-oConnectTimeout={_CONNECT_SECONDS}"]
        options += ["-L", f"{path}:{self._server.entry}:{self._server.port}"]
        try:
            ssh = SshProcess(self._link, self._server, self._run_key, options)
        except OSError as error:
            return "no client", f"ssh could not be started: {error.strerror}"
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            try:
                self._greet(ssh.connection)
                # Held by a descriptor and not by its name, ssh's socket is not left behind by a crash.
                forward = os.open(path, os.O_PATH)
                held.callback(os.close, forward)
            finally:
                os.unlink(path)
            self._carry(ssh.connection, socket.AF_UNIX, f"/proc/self/fd/{forward}")
        return ssh.close()

    def _greet(self, control: socket.socket) -> None:
        """Returns once the server's relay has answered with its first ping."""
        control.settimeout(_LOGIN_SECONDS)
        streams.send(streams.without_delay(control), self._greeting)
        if not control.recv(1, socket.MSG_PEEK):
            raise ConnectionError("the relay there does not answer")

    def _carry(self, control: socket.socket, family: int, entry: str | tuple[str, int]) -> None:
        def dial(for_server: bool) -> socket.socket:
            connection = streams.without_delay(socket.socket(family))
            connection.connect(entry)
            streams.send(connection, replace(self._greeting, purpose="for server" if for_server else "for client"))
            return connection

        self._logins += 1
        self._report("")
        self._neighbour.run(self._greeting.lane, Lane(control, dial))


def _endless(pauses: tuple[float, ...]) -> Iterator[float]:
    return chain(pauses, repeat(pauses[-1]))
