"""The relay's sockets: messages and bulk data on them, with a thread for each, and which ports are listened on."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from ..base import codec

P = ParamSpec("P")
T = TypeVar("T")
_PIPE_BYTES = 1 << 18
_joined: set[socket.socket] = set()
_LISTEN = "0A"


def in_thread(work: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    """Run `work` on the side. A connection that fails ends it quietly."""

    def run() -> None:
        with contextlib.suppress(OSError):
            work(*args, **kwargs)

    threading.Thread(target=run, daemon=True).start()


def send(connection: socket.socket, message: object) -> None:
    body = codec.dumps(message)
    connection.sendall(len(body).to_bytes(2, "big") + body)


def receive(connection: socket.socket, kind: type[T]) -> T:
    """Read one message and no byte of what follows it."""
    try:
        return codec.loads(kind, read_exactly(connection, int.from_bytes(read_exactly(connection, 2), "big")))
    except codec.Malformed as error:
        raise ConnectionError(str(error)) from None


def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionError("the connection ended")
        data += more
    return data


def without_delay(connection: socket.socket) -> socket.socket:
    """Turn off Nagle's algorithm, which would hold up each small collective."""
    if connection.family == socket.AF_INET:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection


def hang_up(connection: socket.socket) -> None:
    """End a connection, and wake the threads that wait on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def join(one: socket.socket, other: socket.socket) -> None:
    """Pass on all that each socket receives to the other, until both directions have ended."""
    for connection in (one, other):
        without_delay(connection).settimeout(None)
    backwards = threading.Thread(target=_pump, args=(other, one), daemon=True)
    _joined.add(one)
    try:
        backwards.start()
        _pump(one, other)
        backwards.join()
    finally:
        _joined.discard(one)


def any_joined() -> bool:
    """Whether this process still carries a connection."""
    return bool(_joined)


def _pump(source: socket.socket, sink: socket.socket) -> None:
    """Pass on all that arrives from `source` to `sink`. With splice, it is never copied into this process."""
    outlet, inlet = os.pipe()
    try:
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while waiting := os.splice(source.fileno(), inlet, _PIPE_BYTES):
            while waiting:
                waiting -= os.splice(outlet, sink.fileno(), waiting)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        # What the sink has sent is still delivered, by the other direction, which then meets its end.
        hang_up(sink)
    finally:
        os.close(outlet)
        os.close(inlet)


def listeners() -> Iterator[tuple[str, int]]:
    """Each listening socket's address and port. Unlike psutil, this reads no connection and no process."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), open(table) as lines:
            next(lines)
            for line in lines:
                _, local, _, state, _ = line.split(maxsplit=4)
                # The kernel lists the listeners first.
                if state != _LISTEN:
                    break
                digits, port = local.split(":")
                words = struct.iter_unpack("=I", bytes.fromhex(digits))
                ip = ipaddress.ip_address(b"".join(word.to_bytes(4, "big") for (word,) in words))
                yield str(getattr(ip, "ipv4_mapped", None) or ip), int(port, 16)
