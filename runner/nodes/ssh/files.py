"""Reads OpenSSH's files, with a cache as every node needs them, and matches their host patterns."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from ...agent.base.encoding import decode, encoding_of

T = TypeVar("T")


@functools.lru_cache(maxsize=256)
def _parsed(path: str, parse: Callable[[bytes], object], stamp: object) -> object:
    with open(path, "rb") as file:
        return parse(file.read())


def load(path: str, parse: Callable[[bytes], T]) -> T | None:
    """A file's parsed content, or None if it cannot be read. It is parsed again only after a change."""
    try:
        status = os.stat(path)
        return cast(T, _parsed(path, parse, (status.st_ino, status.st_size, status.st_ctime_ns)))
    except OSError:
        return None


def text_lines(data: bytes) -> list[str]:
    """The lines of a text file, also as Windows editors save it."""
    errors = "surrogateescape" if encoding_of(data) == "utf-8" else "replace"
    return [line.strip() for line in re.split(r"\r\n|\r|\n", decode(data, errors))]


def _matches(name: str, pattern: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return name == pattern
    return bool(re.fullmatch(re.sub(r"(\\\*)+", ".*", re.escape(pattern)).replace(r"\?", "."), name))


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches `name` and none that starts with `!` does."""
    hits = [pattern for pattern in patterns if _matches(name, pattern.removeprefix("!"))]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)
