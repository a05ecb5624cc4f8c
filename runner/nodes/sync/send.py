"""Streams the files that a node asked for: small ones together, big ones in pieces, several batches at a time."""

import asyncio
import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...agent.sync import receive
from ...agent.sync.files import is_file
from ...agent.sync.listing import Entry
from ...errors import RankdeckError
from ...tasks import cancel
from ..agent import Agent
from .project import LEAVE_IT_OUT, unreadable

BATCH_BYTES = 1 << 20
BATCH_FILES = 500
IN_FLIGHT = 3


class Part(NamedTuple):
    """The entry with that number in the listing, from `start` on."""

    number: int
    entry: Entry
    start: int


def parts_wanted(node: str, entries: Sequence[Entry], status: receive.Status) -> list[Part]:
    """A node can ask only for regular files of the listing."""
    parts = []
    for number in status.wanted:
        if not 0 <= number < len(entries) or not is_file(entries[number].content):
            raise RankdeckError(f"{node} asked for a file that is not in the project.")
        entry = entries[number]
        parts.append(Part(number, entry, min(max(0, status.begun.get(entry.content, 0)), entry.size)))
    return parts


def _batches(root: str, parts: Sequence[Part]) -> Iterator[tuple[list[tuple[int, int]], bytes]]:
    pieces: list[tuple[int, int]] = []
    blocks: list[bytes] = []
    room = BATCH_BYTES
    for number, entry, position in parts:
        try:
            with open(f"{root}/{entry.path}", "rb", buffering=0) as file:
                file.seek(position)
                while True:
                    block = file.read(min(room, entry.size - position))
                    if not block and position < entry.size:
                        raise RankdeckError(
                            f"{entry.path} changed while it was being copied.",
                            f"Try again. If a program keeps writing it, {LEAVE_IT_OUT}.",
                        )
                    pieces.append((number, len(block)))
                    blocks.append(block)
                    position, room = position + len(block), room - len(block)
                    if not room or len(pieces) == BATCH_FILES:
                        yield pieces, b"".join(blocks)
                        pieces, blocks, room = [], [], BATCH_BYTES
                    if position == entry.size:
                        break
        except OSError as error:
            raise unreadable(error) from None
    if pieces:
        yield pieces, b"".join(blocks)


async def send(
    agent: Agent, session: str, root: str, parts: Sequence[Part], advance: Callable[[int], None]
) -> None:
    """`advance` hears of the bytes that the node has stored."""

    async def deliver(number: int, pieces: list[tuple[int, int]], data: bytes) -> None:
        await agent.call(receive.receive, session, number, pieces, data)
        advance(len(data))

    batches, number = _batches(root, parts), 0
    flying: collections.deque[asyncio.Task[None]] = collections.deque()
    try:
        while batch := await asyncio.to_thread(next, batches, None):
            if len(flying) == IN_FLIGHT:
                await flying.popleft()
            flying.append(asyncio.create_task(deliver(number, *batch)))
            number += 1
        while flying:
            await flying.popleft()
    finally:
        await cancel(flying)
