"""Waiting with a time limit, on the nodes and on the operator's machine."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def in_time(work: Awaitable[T], seconds: float | None) -> T:
    """Like `asyncio.wait_for`, which before Python 3.12 drops a cancellation that comes just as its work ends."""
    task = asyncio.ensure_future(work)
    try:
        done, _ = await asyncio.wait([task], timeout=seconds)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    if task.cancelled() and not done:
        raise asyncio.TimeoutError
    return task.result()
