"""Cuts files into messages: small ones together, big ones in pieces."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

BATCH_BYTES = 1 << 20
BATCH_FILES = 500

Part = tuple[int, str, int, int]
"""An entry's number in the listing, its path, and the positions at which to start and stop reading."""


@dataclass(frozen=True)
class Batch:
    """`data` holds the next bytes of several entries; `pieces` give each one's number and length."""

    pieces: list[tuple[int, int]]
    data: bytes


def read_batches(
    root: str, parts: Iterable[Part], failed: Callable[[str, Exception], None]
) -> Iterator[Batch]:
    """`failed` hears of a file that cannot be read, or with EOFError of one that has shrunk."""
    pieces: list[tuple[int, int]] = []
    blocks: list[bytes] = []
    room = BATCH_BYTES
    for number, path, position, end in parts:
        try:
            with open(f"{root}/{path}", "rb", buffering=0) as file:
                file.seek(position)
                while True:
                    block = file.read(min(room, end - position))
                    if not block and position < end:
                        raise EOFError
                    pieces.append((number, len(block)))
                    blocks.append(block)
                    position, room = position + len(block), room - len(block)
                    if not room or len(pieces) == BATCH_FILES:
                        yield Batch(pieces, b"".join(blocks))
                        pieces, blocks, room = [], [], BATCH_BYTES
                    if position == end:
                        break
        except (OSError, EOFError) as error:
            failed(path, error)
    if pieces:
        yield Batch(pieces, b"".join(blocks))
