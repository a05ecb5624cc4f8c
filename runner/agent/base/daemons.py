"""Starts a node's daemons (the keepers, the queue and the waiting Pythons), and carries requests to them.

A daemon inherits a Unix socket that listens already, so nobody has to wait for it to start. A request is a line of
JSON, and so is each answer.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from . import codec
from .files import locked

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
_LARGEST_REQUEST = 64 << 20


def module_command(module: str, *arguments: object) -> list[str]:
    """A command line that calls `main` of one of the agent's modules, in this Python with this path."""
    # Without site-packages' start-up hooks; sys.path is given in full.
    program = f"import sys; sys.path[:] = {sys.path!r}; "
    program += f"from rankdeck.runner.agent.{module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", program, *map(str, arguments)]


def start(argv: Sequence[str], descriptors: Sequence[int], output: Any, **options: Any) -> subprocess.Popen[bytes]:
    """Start a process that outlives this one. It inherits `descriptors`, and prints to `output`.

    `output` is an open file, or `subprocess.PIPE` to drop what it prints. `options` are those of Popen.
    """
    options = {"stdin": subprocess.DEVNULL, "cwd": "/", **options}
    daemon = subprocess.Popen(
        argv, stdout=output, stderr=subprocess.STDOUT, pass_fds=descriptors, start_new_session=True, **options
    )
    threading.Thread(target=daemon.communicate if daemon.stdout else daemon.wait, daemon=True).start()
    return daemon


def connect_or_start(
    path: Path,
    lock: Path,
    start_with: Callable[[socket.socket], object],
    timeout: float | None,
    kind: int = socket.SOCK_STREAM,
) -> socket.socket:
    """Connect to the daemon at `path`. If there is none, `start_with` gets a listener there, to start one with."""
    with locked(lock):
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return connect(path, timeout, kind)
        with listen(path, kind) as listener:
            start_with(listener)
            return connect(path, timeout, kind)


def send(connection: socket.socket, request: object) -> socket.socket:
    """Send `request`, and return the connection for its answers. It is closed if sending fails."""
    try:
        connection.sendall(codec.dumps(request) + b"\n")
    except OSError:
        connection.close()
        raise
    return connection


def read_answer(connection: socket.socket) -> Any:
    """Read one answer, and hang up. Raises Malformed if the daemon hung up first."""
    with connection, connection.makefile("rb") as answers:
        return codec.parse(answers.readline())


async def serve(
    listener: socket.socket, kind: type[T], answer: Callable[[T, "asyncio.StreamWriter"], Awaitable[object]]
) -> None:
    """Start answering requests of `kind`, one for each connection. One that cannot be read is answered `false`.

    Where `answer` returns None, it has kept the writer for later news, and the connection stays open.
    """
    # The agent itself does without asyncio, which is slow to import.
    import asyncio

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            try:
                request = codec.loads(kind, await reader.readline())
            except codec.Malformed:
                reply: object = False
            else:
                reply = await answer(request, writer)
            if reply is None:
                await reader.read()
            else:
                writer.write(codec.dumps(reply) + b"\n")
                await writer.drain()

    await asyncio.start_unix_server(converse, sock=listener, limit=_LARGEST_REQUEST)


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """Name `path` through a descriptor of its folder, because a socket's address may have only 107 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def listen(path: Path, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """Listen at `path`, replacing any socket that is there. Another process may accept on the listener."""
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
