"""The link to this machine, which needs no SSH."""

import asyncio
import contextlib


class LocalChannel:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._input, self._output, self._errors = process.stdin, process.stdout, process.stderr

    async def read(self) -> bytes:
        return await self._output.read(1 << 20)

    def write(self, data: bytes) -> None:
        if not self._input.is_closing():
            self._input.write(data)

    async def drain(self) -> None:
        await self._input.drain()

    async def errors(self) -> str:
        with contextlib.suppress(asyncio.TimeoutError):
            return (await asyncio.wait_for(self._errors.read(1 << 16), 1)).decode(errors="replace")[-2000:]
        return ""

    def close(self) -> None:
        # Closing the pipes through the transport also ends the shell, and leaves the loop nothing to warn of.
        self._process._transport.close()  # type: ignore[attr-defined]


class LocalLink:
    address = None
    is_windows = False

    async def shell(self) -> LocalChannel:
        pipe = asyncio.subprocess.PIPE
        # Its own session, so that Ctrl-C in the terminal does not take the agent away from `stop`.
        process = await asyncio.create_subprocess_exec(
            "sh", "-s", stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, limit=1 << 20
        )
        return LocalChannel(process)

    async def forward(self, port: int) -> int:
        return port

    def close(self) -> None:
        """There is no connection to close."""
