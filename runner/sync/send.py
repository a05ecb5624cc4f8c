"""Streams the files that a node asked for, several batches at a time."""

import asyncio
import collections
from collections.abc import Callable, Sequence

from ..agent.sync import receive
from ..agent.sync.batches import Batch, Part, read_batches
from ..agent.sync.files import is_file
from ..agent.sync.listing import ListedFile
from ..errors import RankdeckError
from ..nodes.agent import Agent
from ..tasks import cancel
from .project import unreadable

# sshd takes 2 MiB at a time, and the third waits its turn.
IN_FLIGHT = 3


def parts_wanted(node: str, entries: Sequence[ListedFile], status: receive.Status) -> list[Part]:
    """The parts that a node asked for, checked to be regular files of the listing."""
    for number, start in status.wanted:
        if not (0 <= number < len(entries) and is_file(entries[number].content) and 0 <= start <= entries[number].size):
            raise RankdeckError(f"{node} asked for a file that is not in the project.")
    return [(number, entries[number].path, start, entries[number].size) for number, start in status.wanted]


async def send(agent: Agent, session: str, root: str, parts: Sequence[Part], advance: Callable[[int], None]) -> None:
    """Send `parts`, calling `advance` with the number of bytes each time that the node has stored some."""

    async def deliver(number: int, batch: Batch) -> None:
        await agent.call(receive.receive, session, number, batch)
        advance(len(batch.data))

    batches, number = read_batches(root, parts), 0
    flying: collections.deque[asyncio.Task[None]] = collections.deque()
    try:
        while batch := await asyncio.to_thread(lambda: next(batches, None)):
            if len(flying) == IN_FLIGHT:
                await flying.popleft()
            flying.append(asyncio.create_task(deliver(number, batch)))
            number += 1
        while flying:
            await flying.popleft()
    except OSError as error:
        raise unreadable(error) from None
    finally:
        await cancel(flying)
