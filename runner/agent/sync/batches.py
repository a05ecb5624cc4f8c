"""Cuts files into messages: small ones together, big ones in pieces."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

BATCH_BYTES = 1 << 20
BATCH_FILES = 500
_GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

Part = tuple[int, str, int, int]
"""An entry's number in the listing, its path, and the positions at which to start and stop reading."""


@dataclass(frozen=True)
class Batch:
    """`data` holds the next bytes of several entries; `pieces` give each one's number and length."""

    pieces: list[tuple[int, int]]
    data: bytes


def read_batches(root: str, parts: Iterable[Part]) -> Iterator[Batch]:
    """Read `parts` into batches. A file that has shrunk or gone is left incomplete, which the receiver notices."""
    pieces: list[tuple[int, int]] = []
    blocks: list[bytes] = []
    room = BATCH_BYTES
    for number, path, position, end in parts:
        with contextlib.suppress(*_GONE), open(f"{root}/{path}", "rb", buffering=0) as file:
            file.seek(position)
            while True:
                block = file.read(min(room, end - position))
                if not block and position < end:
                    break
                pieces.append((number, len(block)))
                blocks.append(block)
                position, room = position + len(block), room - len(block)
                if not room or len(pieces) == BATCH_FILES:
                    yield Batch(pieces, b"".join(blocks))
                    pieces, blocks, room = [], [], BATCH_BYTES
                if position == end:
                    break
    if pieces:
        yield Batch(pieces, b"".join(blocks))
