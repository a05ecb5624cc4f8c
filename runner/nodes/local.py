"""The link to this machine, which needs no SSH."""

import asyncio
import socket
import subprocess
import sys
import tempfile
import threading
from typing import IO


def can_be_a_node() -> bool:
    """Whether the agent can run on this machine. The operator's side also runs on macOS."""
    return sys.platform == "linux"


class LocalChannel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, errors: IO[bytes]) -> None:
        self._reader, self._writer, self._errors = reader, writer, errors

    async def read(self) -> bytes:
        try:
            return await self._reader.read(1 << 20)
        except ConnectionError:
            return b""

    def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def drain(self) -> None:
        await self._writer.drain()

    async def errors(self) -> str:
        self._errors.seek(max(0, self._errors.seek(0, 2) - 2000))
        return self._errors.read().decode(errors="replace")

    def close(self) -> None:
        self._writer.transport.abort()
        self._errors.close()


class LocalLink:
    address = None
    port = None
    host_key = None
    is_windows = False

    async def shell(self) -> LocalChannel:
        ours, theirs = socket.socketpair()
        errors = tempfile.TemporaryFile()  # noqa: SIM115 - the channel closes it
        # Not an asyncio subprocess, which complains if it outlives the loop: this one ends after its input does.
        # In its own session, so that Ctrl-C in the terminal does not take the agent away from `stop`.
        with theirs:
            shell = subprocess.Popen(
                ["sh", "-s"], stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=errors, start_new_session=True
            )
        threading.Thread(target=shell.wait, daemon=True).start()
        return LocalChannel(*await asyncio.open_connection(sock=ours, limit=1 << 20), errors)

    async def forward(self, port: int) -> int:
        return port

    def close(self) -> None:
        """There is no connection to close."""
