"""What both sides of a sync agree on about a file: its content, its stamp, and which ones never travel."""

import hashlib
import os
import time
from collections.abc import Callable, Collection, Iterator

STORE = ".rankdeck"
OUTPUT_MARKER = ".rankdeck-output"
NEVER = frozenset({".git", "__pycache__", "cluster.toml", STORE})
LINK = "->"
"""A link's content is this and its target. A regular file's is its SHA-256."""
FOLDER = "/"
HUB = "hf:"
"""Starts an input that lies in the Hugging Face cache."""
BLOCK = 1 << 20
# The coarsest clock of any file system is FAT's.
_CLOCK_TICK_NS = 2_000_000_000


def is_source(path: str) -> bool:
    return path.endswith(".py")


def is_file(content: str) -> bool:
    return content != FOLDER and not content.startswith(LINK)


def is_environment(names: Collection[str]) -> bool:
    """Whether a folder that holds `names` is a virtual or a conda environment."""
    return "pyvenv.cfg" in names or "conda-meta" in names


def stamp(status: os.stat_result) -> str:
    """A text that changes whenever the file does, even if a tool puts the modification time back."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def is_stamp_reliable(status: os.stat_result) -> bool:
    """Whether the file is old enough that a write would change its stamp. Two in one clock tick look the same."""
    return abs(time.time_ns() - status.st_mtime_ns) > _CLOCK_TICK_NS


def measure(path: str, advance: Callable[[int], None] | None = None) -> tuple[str, int]:
    """A regular file's SHA-256, and how many bytes went into it. The file may have grown since."""
    digest, size = hashlib.sha256(), 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(BLOCK):
            digest.update(block)
            size += len(block)
            if advance:
                advance(len(block))
    return digest.hexdigest(), size


def hash_file(path: str) -> str:
    return measure(path)[0]


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def ancestors(path: str) -> Iterator[str]:
    """The folders above a relative path, nearest first."""
    while path := parent(path):
        yield path


def within(path: str, places: Collection[str]) -> bool:
    """Whether `path` is one of `places` or lies below one."""
    return path in places or any(folder in places for folder in ancestors(path))


def is_plain(path: str) -> bool:
    """Whether `path` is relative and cannot name anything outside the folder that it starts in."""
    return "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def has_size(path: str, size: int) -> bool:
    status = status_of(path)
    return status is not None and status.st_size == size
