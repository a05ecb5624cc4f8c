"""Measures a route of a tunnel that is up. The receiver counts, as the sender only sees its relay's buffers."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator

from ..base.wire import Refusal
from . import streams
from .lanes import BULK
from .local import REPLY, REQUEST, socket_name

_ECHO, _FLOOD = b"e", b"f"
_ECHOES = 5
_BLOCK = 1 << 18


def send_to_callers(address: str) -> Iterator[int | None]:
    """Listen at the node's tunnel address for `measure`, and yield the port."""
    with socket.create_server((address, 0)) as server:
        yield server.getsockname()[1]
        server.settimeout(0.1)
        while True:
            with contextlib.suppress(TimeoutError):
                streams.in_thread(_send, server.accept()[0])
            yield None


def _send(caller: socket.socket) -> None:
    with streams.without_delay(caller):
        while streams.read_exactly(caller, 1) == _ECHO:
            caller.sendall(_ECHO)
        block = os.urandom(_BLOCK)
        while True:
            caller.sendall(block)


def measure(own: str, sender: str, port: int, warm_up: float, seconds: float) -> tuple[float, float]:
    """The round trip in seconds to the tunnel address `sender`, and the bytes a second that arrive from there."""
    with socket.socket(socket.AF_UNIX) as relay:
        relay.settimeout(30)
        relay.connect(socket_name(own))
        relay.sendall(REQUEST.pack(socket.inet_aton(sender), port, BULK))
        if not (reply := relay.recv(REPLY.size)):
            raise Refusal("The tunnel did not come up.")
    with socket.create_connection((sender, REPLY.unpack(reply)[0]), 10, (own, 0)) as connection:
        streams.without_delay(connection)
        buffer = bytearray(_BLOCK)

        def echo() -> float:
            started = time.monotonic()
            connection.sendall(_ECHO)
            streams.read_exactly(connection, 1)
            return time.monotonic() - started

        def receive_for(span: float) -> float:
            started, total = time.monotonic(), 0
            while (elapsed := time.monotonic() - started) < span:
                if not (count := connection.recv_into(buffer)):
                    raise Refusal("The tunnel went down.")
                total += count
            return total / elapsed

        round_trip = min(echo() for _ in range(_ECHOES))
        connection.sendall(_FLOOD)
        receive_for(warm_up)
        return round_trip, receive_for(seconds)
