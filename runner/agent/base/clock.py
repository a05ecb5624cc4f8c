"""Clocks that do not depend on the node's date, which may be hours off after a sleep, and waiting with a time limit."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

_PAUSE = 5.0
T = TypeVar("T")


def uptime() -> float:
    """Seconds since boot, for time-outs. Unlike `time.monotonic`, it counts time asleep."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class RunClock:
    """Wall time that jumps forward to the latest peer timestamp, so that all nodes' incidents sort in causal order."""

    def __init__(self, start: float) -> None:
        self._offset = start - uptime()
        self._checked = uptime(), time.monotonic()

    def now(self) -> float:
        return uptime() + self._offset

    def catch_up(self, told: float) -> None:
        self._offset = max(self._offset, told - uptime())

    def pause(self) -> str | None:
        """Describe how this machine has slept or frozen since the last call. None if it has not. Call it often."""
        before, self._checked = self._checked, (uptime(), time.monotonic())
        passed, awake = self._checked[0] - before[0], self._checked[1] - before[1]
        if passed - awake > 1:
            return f"was asleep for {passed - awake:.0f} s"
        return f"stood still for {passed:.0f} s, asleep or frozen" if passed > _PAUSE else None


async def in_time(work: Awaitable[T], seconds: float | None) -> T:
    """Await `work` for at most `seconds`.

    It replaces `asyncio.wait_for`, which before Python 3.12 can drop a cancellation.
    """
    task = asyncio.ensure_future(work)
    try:
        done, _ = await asyncio.wait([task], timeout=seconds)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    if task.cancelled() and not done:
        raise asyncio.TimeoutError
    return task.result()
