"""Unix sockets at any path. An address may have only 107 bytes, so it is named through a descriptor of its folder."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def listen(path: Path, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """Listen in place of any socket that is there, for another process to accept on."""
    path.unlink(missing_ok=True)
    with contextlib.ExitStack() as unless_bound, _address(path) as address:
        listener = unless_bound.enter_context(socket.socket(socket.AF_UNIX, kind))
        listener.bind(address)
        listener.listen(128)
        unless_bound.pop_all()
    return listener


def connect(path: Path, timeout: float | None, kind: int = socket.SOCK_STREAM) -> socket.socket:
    with contextlib.ExitStack() as unless_connected, _address(path) as address:
        connection = unless_connected.enter_context(socket.socket(socket.AF_UNIX, kind))
        connection.settimeout(timeout)
        connection.connect(address)
        unless_connected.pop_all()
    return connection
