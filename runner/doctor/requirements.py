"""Reads pip's requirements files, as far as they name packages."""

import posixpath
import re
from collections.abc import Callable, Iterator

from packaging.requirements import InvalidRequirement, Requirement

FILE_NAME = "requirements.txt"


def read_requirements(read: Callable[[str], str]) -> list[Requirement]:
    """`read` gives a file's text by its path in the project. Options, bare URLs and paths are passed over."""
    return list(_requirements(FILE_NAME, read, set()))


def _requirements(path: str, read: Callable[[str], str], seen: set[str]) -> Iterator[Requirement]:
    seen.add(path)
    for line in read(path).replace("\\\n", " ").split("\n"):
        line = re.sub(r"(^|\s)#.*", "", " ".join(line.split())).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[ =]*(\S+)", line):
            inner = posixpath.normpath(posixpath.join(posixpath.dirname(path), included[1]))
            if inner not in seen and "://" not in line:
                yield from _requirements(inner, read, seen)
        elif not line.endswith((".whl", ".zip", ".tar.gz")) or "@" in line:
            try:
                yield Requirement(line.partition(" --")[0])
            except InvalidRequirement:
                continue
