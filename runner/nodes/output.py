"""What a program on a node printed."""

import contextlib
from collections.abc import AsyncGenerator

from ..agent.machine.commands import Output

_KEPT = 1 << 16


async def last_output(stream: AsyncGenerator[Output, None]) -> tuple[bytes, Output]:
    """The end of a program's output, and the item that tells how it ended."""
    said, last = b"", Output()
    async with contextlib.aclosing(stream):
        async for last in stream:
            said = (said + last.data)[-_KEPT:]
    return said, last
