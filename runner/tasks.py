"""Running several coroutines at once without leaving any behind."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from .errors import RankdeckError

T = TypeVar("T")


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel `tasks` and wait until they have ended."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def uninterrupted(work: Awaitable[T]) -> T:
    """See `work` through, ignoring any cancellation meanwhile."""
    task = asyncio.ensure_future(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()


async def on_each(nodes: Iterable[str], work: Callable[[str], Awaitable[T]]) -> dict[str, T | RankdeckError]:
    """`work` for every node at once. One node's failure is its result, and stops no other."""

    async def outcome(node: str) -> tuple[str, T | RankdeckError]:
        try:
            return node, await work(node)
        except RankdeckError as error:
            return node, error

    return dict(await gather_or_cancel(map(outcome, nodes)))
