"""Matches paths against one .gitignore, or a job's `exclude`, as git does."""

import functools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..agent.base.encoding import encoding_of

_NOTHING = "(?!)"


class _Rule(NamedTuple):
    """`name` must match a path's last part; `path` and `depth`, where set, the whole of it."""

    ignores: bool
    folders_only: bool
    name: re.Pattern[str]
    path: re.Pattern[str] | None
    depth: int | None


def read_lines(data: bytes) -> list[str]:
    """A .gitignore's lines, however it was saved. Bytes that are not UTF-8 match the same bytes in a name."""
    codec = encoding_of(data)
    text = os.fsdecode(data) if codec == "utf-8" else data.decode(codec, "replace")
    return re.split("\r\n|\r|\n", text.removeprefix("\ufeff"))


def _regex(pattern: str) -> re.Pattern[str]:
    # Imported late, as it is slow to import and many projects have no pattern.
    from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

    source, _ = GitIgnoreBasicPattern.pattern_to_regex(f"/{pattern}")
    return re.compile(source or _NOTHING, re.DOTALL)


def _rule(line: str) -> _Rule | None:
    """Parse one line; None if it can match nothing.

    A pathspec pattern also matches everything below a match, so `!src/` would let `src/a.o` in again after `*.o`.
    Git judges each name by itself. So the last part of the pattern, and its depth, are checked as well.
    """
    pattern = re.sub(r"(?<!\\) +$", "", line).removeprefix("!")
    folders_only = pattern.endswith("/")
    anchored = "/" in pattern.removesuffix("/")
    parts = pattern.removesuffix("/").removeprefix("/").split("/")
    if line.startswith("#") or not all(parts):
        return None
    try:
        name = _regex("*" if parts[-1] == "**" else parts[-1])
        path = _regex("/".join(parts)) if anchored else None
    except (ValueError, re.error):
        # As in git, a malformed pattern matches nothing.
        return None
    depth = len(parts) - 1 if anchored and "**" not in parts else None
    return _Rule(not line.startswith("!"), folders_only, name, path, depth)


class Patterns:
    """`base` is the folder that they apply to, with a final slash unless it is the project's own."""

    def __init__(self, lines: Iterable[str], base: str = "") -> None:
        self._lines, self._base = [line for line in lines if line], base

    @functools.cached_property
    def _rules(self) -> list[_Rule]:
        return [rule for rule in map(_rule, reversed(self._lines)) if rule]

    @functools.cached_property
    def _any_name(self) -> re.Pattern[str]:
        return re.compile("|".join(rule.name.pattern for rule in self._rules) or _NOTHING, re.DOTALL)

    def ignores(self, path: str, is_folder: bool) -> bool | None:
        """What the last matching pattern says of `path`, whose folders were let through; None if none matches."""
        if not self._lines:
            return None
        path, name = path.removeprefix(self._base), path.rpartition("/")[2]
        if not self._any_name.search(name):
            return None
        for rule in self._rules:
            if (
                (is_folder or not rule.folders_only)
                and rule.name.search(name)
                and (rule.path is None or rule.path.search(path))
                and rule.depth in (None, path.count("/"))
            ):
                return rule.ignores
        return None
