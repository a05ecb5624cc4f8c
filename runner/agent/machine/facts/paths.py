"""Looks at the files that a command names. A checkpoint is checked by its frame; nothing is unpickled."""

import hashlib
import itertools
import json
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ...model.file_names import CHECKPOINT_SUFFIXES

_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_END_SIZE = 66_000
"""Enough to hold a zip file's closing record, which may be followed by a comment of 64 KiB."""
_FILES_SEEN = 64


@dataclass(frozen=True)
class PathFacts:
    """A file, or a folder that holds something. Equal files have equal marks; a folder has none."""

    size: int = 0
    mark: str | None = None
    damage: str | None = None


def path_facts(workdir: str, paths: tuple[str, ...]) -> dict[str, PathFacts]:
    """Facts for those of `paths` that exist."""
    found = {path: _look(Path(workdir, path)) for path in paths}
    return {path: facts for path, facts in found.items() if facts}


def _look(path: Path) -> PathFacts | None:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            return _folder(path)
        # Reading a pipe or a device could block, or use up the job's input.
        return _file(path) if stat.S_ISREG(mode) else PathFacts()
    except PermissionError:
        return PathFacts()
    except (OSError, ValueError):
        return None


def _folder(path: Path) -> PathFacts | None:
    with os.scandir(path) as listing:
        entries = list(itertools.islice(listing, _FILES_SEEN))
    files = {
        entry.name: facts
        for entry in entries
        if entry.name.endswith(CHECKPOINT_SUFFIXES) and entry.is_file() and (facts := _look(Path(entry)))
    }
    damage = next((f"{name}: {facts.damage}" for name, facts in sorted(files.items()) if facts.damage), None)
    largest = max((facts.size for facts in files.values()), default=0)
    return PathFacts(largest, None, damage) if entries else None


def _file(path: Path) -> PathFacts:
    with path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(_END_SIZE)
        file.seek(max(0, size - _END_SIZE))
        end = file.read(_END_SIZE)
        if not size:
            damage = "it is empty" if path.name.endswith(CHECKPOINT_SUFFIXES) else None
        elif path.suffix == ".safetensors":
            damage = _safetensors_damage(file, size)
        else:
            cut_short = _ZIP_START.startswith(start[:4]) and _ZIP_END not in end
            damage = "its zip directory is missing, so it was cut short" if cut_short else None
    return PathFacts(size, f"{size}-{hashlib.sha256(start + end).hexdigest()[:12]}", damage)


def _safetensors_damage(file: BinaryIO, size: int) -> str | None:
    file.seek(0)
    header_size = int.from_bytes(file.read(8), "little")
    try:
        tensors = json.loads(file.read(min(header_size, size, 100_000_000)))
        ends = [int(entry["data_offsets"][1]) for name, entry in tensors.items() if name != "__metadata__"]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        return "its header cannot be read"
    expected = 8 + header_size + max(ends, default=0)
    return f"it has {size:,} of {expected:,} bytes" if size < expected else None
