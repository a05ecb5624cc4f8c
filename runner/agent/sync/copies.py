"""Writes the files that come from another node, and moves them into place once all are there."""

import os
import shutil
from collections.abc import Sequence

from ..base import places
from ..base.wire import Refusal
from .batches import Batch, Part
from .outputs import Found


def parts(listed: Sequence[Found]) -> list[Part]:
    """What to read for a copy of the regular files in `listed`."""
    return [(number, file.path, 0, file.size) for number, file in enumerate(listed) if file.link is None]


def _place(folder: str, path: str) -> str:
    if path.startswith("/") or ".." in path.split("/"):
        raise Refusal(f"A node has sent a file outside the folder: {path}.")
    place = f"{places.expand(folder)}/{path}"
    os.makedirs(os.path.dirname(place), exist_ok=True)
    return place


def discard(folder: str) -> None:
    shutil.rmtree(places.expand(folder), ignore_errors=True)


def append(folder: str, paths: list[str], batch: Batch) -> None:
    """Add each piece of `batch` to the file whose path has the same position in `paths`."""
    position = 0
    for path, (_, length) in zip(paths, batch.pieces, strict=True):
        with open(_place(folder, path), "ab") as file:
            file.write(memoryview(batch.data)[position : position + length])
        position += length


def complete(folder: str, listed: list[Found]) -> None:
    """Check that the files have arrived whole, put them on the disk, and give them their times and modes."""
    for file in (file for file in listed if file.link is None):
        place = _place(folder, file.path)
        if not os.path.isfile(place) or os.path.getsize(place) != file.size:
            why = f"cannot be read: {file.error}" if file.error else "changed while it was copied"
            raise Refusal(f"{file.path} {why}")
        with open(place, "rb") as written:
            os.fsync(written.fileno())
        os.utime(place, ns=(file.modified, file.modified))
        os.chmod(place, file.mode | 0o600)
    # Links come last, so that nothing is written through one.
    links = [(file.link, _place(folder, file.path)) for file in listed if file.link is not None]
    for target, place in links:
        if not os.path.lexists(place):
            os.symlink(target, place)
