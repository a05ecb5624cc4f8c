"""The keeper's hold on the waiting Python, from which each attempt's launcher is forked."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Mapping
from typing import IO

from ..base import codec
from ..model.orders import LARGEST_PACKET
from ..model.record import Notice
from . import warm

LINGER = 5.0
"""Seconds for which the waiting Python stays after a queued run, for the next one."""


class WarmLauncher:
    def __init__(self, held: socket.socket | None, node: str, notify: Callable[[Notice], None]) -> None:
        self._held, self._node, self._notify = held, node, notify
        if held:
            held.set_inheritable(False)
            asyncio.get_running_loop().add_reader(held, self._hear, held)

    def _hear(self, held: socket.socket) -> None:
        packet = b""
        with contextlib.suppress(OSError):
            packet = held.recv(LARGEST_PACKET)
        if not packet:
            self.release()
        elif problem := codec.loads(warm.WarmStatus, packet).problem:
            text = "ranks start as fresh processes, as CUDA does not start after a fork"
            self._notify(Notice("ranks-start-fresh", self._node, text, problem, "`warm = false` skips the trial."))

    def fork(self, environment: Mapping[str, str], output: IO[bytes]) -> socket.socket | None:
        """Ask for a launcher, and return the socket for its orders. None if there is no waiting Python."""
        if not self._held:
            return None
        orders, theirs = socket.socketpair()
        with theirs:
            try:
                request = codec.dumps({"environment": environment})
                socket.send_fds(self._held, [request], [theirs.fileno(), output.fileno()])
            except OSError:
                orders.close()
                return None
        return orders

    def release(self, linger: bool = False) -> None:
        if held := self._held:
            self._held = None
            asyncio.get_running_loop().remove_reader(held)
            with held, contextlib.suppress(OSError):
                held.send(codec.dumps({"linger": LINGER if linger else 0}))
