"""One SSH login between two relays, as either of them sees it.

The client opens connections with `ssh -L`. The server asks the client to open one for it, and so needs no `ssh -R`,
whose listener sshd may put on the LAN (`GatewayPorts`) and keeps long after a cut.
"""

import contextlib
import queue
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from . import streams
from .ssh import derived_secret

BULK, URGENT = LANES = 0, 1
"""Each link has two logins, so that heartbeats never queue behind tensors and files."""
_PING, _CALL_ME, _GOODBYE = b".", b"c", b"g"
_PING_INTERVAL = 1.0


def entry_token(run_key: str) -> str:
    """What a relay asks of its callers, as any user of its machine can reach its port."""
    return derived_secret(run_key, "entry").hex()


@dataclass(frozen=True)
class Greeting:
    """The client's first message on each connection: one that controls a lane, or that either side wanted."""

    token: str
    node: str
    lane: int
    purpose: Literal["control", "for client", "for server"]


class Lane:
    """`dial` is given on the client, and opens another connection to the server's relay."""

    def __init__(self, control: socket.socket, dial: Callable[[bool], socket.socket] | None = None) -> None:
        self._control, self._dial = control, dial
        self._delivered: queue.SimpleQueue[socket.socket | None] = queue.SimpleQueue()
        self._carried: weakref.WeakSet[socket.socket] = weakref.WeakSet([control])
        self._lock = threading.Lock()
        self.is_up = True

    def open(self) -> socket.socket:
        """A new connection to the relay at the other end."""
        if self._dial:
            return self.carry(self._dial(False))
        self._control.sendall(_CALL_ME)
        if not (connection := self._delivered.get()):
            self._delivered.put(None)
            raise ConnectionError("the lane went down")
        return connection

    def deliver(self, connection: socket.socket) -> None:
        """Take a connection that the client opened because `open` asked for one."""
        self._delivered.put(self.carry(connection))

    def carry(self, connection: socket.socket) -> socket.socket:
        """Have `connection` end with the lane. After a cut, sshd would keep it open for hours."""
        with self._lock:
            self._carried.add(connection)
            if not self.is_up:
                streams.hang_up(connection)
        return connection

    def drop(self) -> None:
        with self._lock:
            self.is_up = False
            for connection in self._carried:
                streams.hang_up(connection)
        self._delivered.put(None)

    def say_goodbye(self) -> None:
        with contextlib.suppress(OSError):
            self._control.send(_GOODBYE)

    def run(
        self, is_lost: Callable[[float], bool], serve: Callable[[socket.socket], None], left: Callable[[], None]
    ) -> bool:
        """Exchange pings until the lane breaks (True), or `is_lost` gives up on that many seconds of silence (False).

        `serve` gets each connection that the server asks for. `left` is called when the other keeper has ended.
        """
        readable = select.poll()
        readable.register(self._control, select.POLLIN)
        heard, pinged = time.monotonic(), -_PING_INTERVAL
        try:
            while not is_lost(time.monotonic() - heard):
                if time.monotonic() - pinged >= _PING_INTERVAL:
                    pinged = time.monotonic()
                    # A failure shows in the reading, after any goodbye that still waits there.
                    with contextlib.suppress(OSError):
                        self._control.sendall(_PING)
                if readable.poll(1000 * _PING_INTERVAL):
                    order, heard = streams.read_exactly(self._control, 1), time.monotonic()
                    if order == _CALL_ME:
                        streams.in_thread(self._call_back, serve)
                    elif order == _GOODBYE:
                        left()
        except OSError:
            return True
        finally:
            self.drop()
        return False

    def _call_back(self, serve: Callable[[socket.socket], None]) -> None:
        assert self._dial
        serve(self.carry(self._dial(True)))
