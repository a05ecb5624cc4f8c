"""Lists what lies under the shared paths. Keepers and ranks both do, and compare what they saw by its digest."""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import stat
from collections.abc import Collection, Mapping

from ..model.file_names import is_log, series

DRAFT = ".rankdeck-draft-"
"""Begins the name of a copy that is still being written."""


def crowd(path: str) -> str:
    """The name of all files with the suffix of `path` in folders like its own, such as `out/samples/*.png`."""
    folder, name = posixpath.split(path)
    return f"{series(folder)}/*{series(posixpath.splitext(name)[1])}"


def walk(roots: Mapping[str, str], left_out: Collection[str]) -> dict[str, os.stat_result]:
    """Every file, folder and link under `roots`, which gives each shared path's place on this node.

    A link that leads out of the shared paths is followed, as its copy would lead nowhere. The crowds in `left_out` are
    skipped.
    """
    inside = tuple(f"{os.path.realpath(place)}/" for place in roots.values())
    found, pending = {}, list(roots.items())
    for path, place in pending:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(place)
            if stat.S_ISLNK(status.st_mode) and os.path.exists(place):
                target = f"{os.path.realpath(place)}/"
                leads_back = target.startswith(inside) or any(root.startswith(target) for root in inside)
                if not leads_back or (path in roots and os.path.isdir(place)):
                    status, inside = os.stat(place), (*inside, target)
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                found[path] = status
            if stat.S_ISDIR(status.st_mode):
                names = (name for name in os.listdir(place) if name != ".rankdeck" and not name.startswith(DRAFT))
                entries = ((f"{path}/{name}", f"{place}/{name}") for name in names)
                pending += (entry for entry in entries if not left_out or crowd(entry[0]) not in left_out)
    return found


def digest(found: Mapping[str, os.stat_result], moving: Collection[str]) -> str:
    """Changes when any of `found` does, apart from logs and from the series in `moving`."""
    stamps = sorted(
        (path, *(() if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)))
        for path, status in found.items()
        if not is_log(path) and series(path) not in moving
    )
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()
