"""The project as the operator describes it to a node."""

import json
import zlib
from typing import NamedTuple

from ..base.wire import Refusal
from .files import STORE, is_plain

EVERYTHING = "."
"""In `kept`, it means that nothing is ever removed."""
SET_ASIDE = ".."
"""In `kept`, it means that what would be removed goes to the backups instead."""
DAMAGED = (zlib.error, ValueError, TypeError)
"""What `unpack` raises for bytes that `pack` did not make."""


class ListedFile(NamedTuple):
    path: str
    content: str
    mode: int
    size: int


class Listing(NamedTuple):
    """What a node should hold. Nothing is removed at the `kept` paths, which this sync is not in charge of.

    The `ignored` paths exist on the operator's machine, but are no part of the project.
    """

    entries: list[ListedFile]
    kept: list[str]
    ignored: list[str]


def pack(listing: Listing) -> bytes:
    # A line for each slice: encoding 100,000 entries in one call would hold up the operator's screen.
    entries = listing.entries
    slices = (entries[start : start + 2000] for start in range(0, len(entries), 2000))
    return zlib.compress("\n".join(map(json.dumps, (listing.kept, listing.ignored, *slices))).encode(), 1)


def unpack(data: bytes) -> Listing:
    kept, ignored, *slices = map(json.loads, zlib.decompress(data).splitlines())
    entries = [ListedFile(*fields) for part in slices for fields in part]
    for entry in entries:
        if not is_plain(entry.path) or entry.path.partition("/")[0] == STORE:
            raise Refusal(f"{entry.path!r} is no path inside the project.")
    return Listing(entries, kept, ignored)
