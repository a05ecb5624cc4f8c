"""An open SSH connection as a Link."""

import asyncio
import contextlib

import asyncssh

from ..link import Channel, NodeDown

_CHUNK = 1 << 20
_ERRORS_KEPT = 4096


class SshChannel:
    def __init__(self, process: asyncssh.SSHClientProcess[bytes]) -> None:
        self._process = process
        self._errors = b""
        # Unread stderr would fill the window that it shares with stdout.
        self._collecting = asyncio.ensure_future(self._collect_errors())

    async def _collect_errors(self) -> None:
        while chunk := await _read(self._process.stderr):
            self._errors = (self._errors + chunk)[-_ERRORS_KEPT:]

    async def read(self) -> bytes:
        return await _read(self._process.stdout)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # drain() reports it
            self._process.stdin.write(data)

    async def drain(self) -> None:
        try:
            await self._process.stdin.drain()
        except (asyncssh.Error, OSError) as error:
            raise ConnectionError(str(error)) from None
        if self._process.is_closing():
            raise ConnectionError("the channel is closed")

    async def errors(self) -> str:
        await asyncio.wait([self._collecting], timeout=1)
        return self._errors.decode(errors="replace")

    def close(self) -> None:
        self._process.close()


async def _read(stream: asyncssh.SSHReader[bytes]) -> bytes:
    try:
        return await stream.read(_CHUNK)
    except (asyncssh.Error, OSError):
        return b""


class SshLink:
    def __init__(self, connection: asyncssh.SSHClientConnection, is_direct: bool) -> None:
        self._connection = connection
        peer = connection.get_extra_info("peername") if is_direct else None
        self.address: str | None = peer[0] if peer else None
        self.port: int | None = peer[1] if peer else None
        key = connection.get_server_host_key()
        self.host_key = " ".join(key.export_public_key().decode().split()[:2]) if key else None
        self.is_windows: bool = "Windows" in connection.get_extra_info("server_version", "")

    async def shell(self) -> Channel:
        try:
            return SshChannel(await self._connection.create_process("sh -s", encoding=None))
        except (asyncssh.Error, OSError) as error:
            fix = "Check that `ssh NODE true` works."
            raise NodeDown("lost", f"The node did not start a command: {error}.", fix) from None

    async def forward(self, port: int) -> int:
        if self._connection.is_closed():
            raise NodeDown("lost", "The connection to the node has ended.")
        listener = await self._connection.forward_local_port("127.0.0.1", 0, "127.0.0.1", port)
        return listener.get_port()

    def close(self) -> None:
        self._connection.close()
