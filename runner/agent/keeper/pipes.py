"""The named pipes through which launchers and ranks reach their keeper, from a container too."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..base import codec

_CAPACITY = 1 << 20


class Pipe:
    def __init__(self, path: Path, received: Callable[[bytes], None]) -> None:
        self.path, self._received = path, received
        self._descriptors: list[int] = []
        self.restore()

    def restore(self) -> None:
        """Make the pipe under its name. Writers that hold a deleted one open are still heard."""
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self.path, 0o600)
        # Open for writing too, so that it stays open as writers come and go.
        self._descriptors.append(descriptor := os.open(self.path, os.O_RDWR | os.O_NONBLOCK))
        asyncio.get_running_loop().add_reader(descriptor, self.drain)

    def enlarge(self) -> None:
        """Give the pipe more room, so that a busy keeper does not hold up a rank that prints."""
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._descriptors[-1], fcntl.F_SETPIPE_SZ, _CAPACITY)

    def drain(self) -> None:
        for descriptor in self._descriptors:
            with contextlib.suppress(BlockingIOError):
                self._received(os.read(descriptor, _CAPACITY))

    def close(self) -> None:
        self.drain()
        while self._descriptors:
            asyncio.get_running_loop().remove_reader(descriptor := self._descriptors.pop())
            os.close(descriptor)


class EventPipe(Pipe):
    """Carries one JSON object a line. Anything else is ignored: a user's script can write here too."""

    def __init__(self, path: Path, handle: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(path, self._split)
        self._handle, self._rest = handle, b""

    def _split(self, data: bytes) -> None:
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[-_CAPACITY:]
        for line in filter(None, lines):
            with contextlib.suppress(codec.Malformed):
                self._handle(codec.decode(dict[str, Any], codec.parse(line)))
