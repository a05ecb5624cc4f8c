"""The byte stream under a connection: TCP or a ProxyCommand, and what its failures mean."""

import asyncio
import concurrent.futures
import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from typing import Any

from ...agent.base.clock import in_time
from ..link import NodeDown
from .questions import one_line
from .settings import Settings

_SECONDS_PER_SPARE_ADDRESS = 3


def unknown_name(settings: Settings) -> NodeDown:
    fix = "Check its spelling, or give the machine's IP address instead."
    return NodeDown("name", f"No address was found for the name {settings.hostname}.", fix)


def refused(settings: Settings) -> NodeDown:
    fix = "Check the port, and start sshd there: sudo systemctl enable --now ssh"
    return NodeDown("refused", f"{settings.place} refused the connection.", fix)


def no_route(settings: Settings) -> NodeDown:
    fix = f"Check that it is on and on this network, and that its firewall allows TCP port {settings.port}."
    if sys.platform == "darwin":
        fix += " macOS says this too until you allow your terminal under Privacy & Security > Local Network."
    return NodeDown("no route", f"There is no route to {settings.place}.", fix)


def timed_out(settings: Settings) -> NodeDown:
    fix = f"Check that it is on and awake, and that its firewall allows TCP port {settings.port}."
    return NodeDown("time-out", f"{settings.place} did not answer within {settings.timeout:g} s.", fix)


async def _resolve(settings: Settings) -> list[Any]:
    query = (settings.hostname, settings.port, settings.family, socket.SOCK_STREAM)
    with contextlib.suppress(socket.gaierror):
        return socket.getaddrinfo(*query, flags=socket.AI_NUMERICHOST)
    answer: concurrent.futures.Future[list[Any]] = concurrent.futures.Future()
    answer.set_running_or_notify_cancel()

    def look_up() -> None:
        try:
            answer.set_result(socket.getaddrinfo(*query))
        except OSError:
            answer.set_result([])

    # In asyncio's own pool, a stuck look-up would hold up the other nodes and the program's exit.
    threading.Thread(target=look_up, daemon=True).start()
    try:
        return await in_time(asyncio.wrap_future(answer), settings.timeout * 0.9)
    except asyncio.TimeoutError:
        return []


async def _connect(family: int, address: Any) -> socket.socket:
    stream = socket.socket(family, socket.SOCK_STREAM)
    try:
        stream.setblocking(False)
        await asyncio.get_running_loop().sock_connect(stream, address)
    except BaseException:
        stream.close()
        raise
    return stream


async def dial(settings: Settings) -> socket.socket:
    try:
        # IPv4 first: a home network's IPv6 is the more likely to be broken.
        addresses = sorted(await _resolve(settings), key=lambda found: found[0] != socket.AF_INET)
    except UnicodeError:
        addresses = []
    failures = []
    for number, (family, *_, address) in enumerate(addresses, 1):
        patience = None if number == len(addresses) else _SECONDS_PER_SPARE_ADDRESS
        try:
            return await in_time(_connect(family, address), patience)
        except (asyncio.TimeoutError, TimeoutError):
            failures.append(timed_out(settings))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            failures.append(refused(settings) if error.errno == errno.ECONNREFUSED else no_route(settings))
    raise failures[0] if failures else unknown_name(settings)


class Proxy:
    """A running ProxyCommand. asyncssh's own would mix the command's stderr into the connection."""

    def __init__(self, command: str) -> None:
        self.stream, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.complaint = ""
        with theirs:
            # Its own session keeps it from Ctrl-C, and from writing over the screen.
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", f"exec {command}"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )

    def close(self) -> None:
        if self._errors.closed:
            return
        # The command may be a wrapper, with children of its own. Until it is waited for, its id is still ours.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._errors:
            self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 300, 0))
            self.complaint = one_line(self._errors.read().decode(errors="replace"))
