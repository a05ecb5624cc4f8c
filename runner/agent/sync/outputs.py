"""The node's half of pull: which files there are, what they hold, and their bytes. It changes nothing."""

import contextlib
import glob
import hashlib
import itertools
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..machine.facts.paths import path_facts
from . import files, frozen, inputs, run_folders
from .batches import Batch, Part, read_batches
from .listing import ListedFile
from .store import Known, Store

PAGE = 2000
Flaw = Literal["changing", "cut-short"]
_QUIET_SECONDS = 1.0
_CACHES = frozenset({".cache", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", ".ipynb_checkpoints"})


@dataclass(frozen=True)
class Found:
    """A file, or with `link` a link. `stamp` is empty while the file is too fresh for it to mean anything."""

    path: str
    mode: int = 0
    size: int = 0
    modified: int = 0
    stamp: str = ""
    link: str | None = None
    error: str | None = None


def find(workdir: str, paths: list[str], input_paths: list[str]) -> Iterator[list[Found]]:
    """List the files at `paths`, which may be patterns. Without `paths`, list all that differ from what sync left."""
    store = Store(workdir)
    if paths:
        found = _named(store.root, paths)
    elif started_with := run_folders.frozen_files(store.root):
        found = _below(store.root, "", {entry.path: _as_frozen(entry) for entry in started_with})
    else:
        found = _below(store.root, "", store.read_manifest().files | inputs.delivered(store.root, input_paths))
    while page := list(itertools.islice(found, PAGE)):
        yield page


def _as_frozen(entry: ListedFile) -> Known:
    """Its stamp leaves out the ctime, which each new hard link to the file moves."""
    return Known(entry.content, entry.mode, f"{entry.size}:{frozen.FROZEN_AT}", True)


def absent(workdir: str, paths: list[str]) -> list[str]:
    return [path for path in paths if not _matches(Store(workdir).root, path)]


def _matches(root: str, given: str) -> list[str]:
    if os.path.exists(f"{root}/{given}"):
        return [given]
    return sorted(path for path in glob.glob(given, root_dir=root) if files.NEVER.isdisjoint(path.split("/")))


def _named(root: str, paths: list[str]) -> Iterator[Found]:
    for given in paths:
        for path in _matches(root, given):
            # A link that the user names is followed: outputs often lie on another disk.
            if os.path.isdir(f"{root}/{path}"):
                yield from _below(root, "" if path == "." else f"{path}/", {}, named=True)
            elif os.path.isfile(f"{root}/{path}"):
                yield _file(root, path, os.stat(f"{root}/{path}"))


def _below(root: str, base: str, synced: dict[str, Known], named: bool = False) -> Iterator[Found]:
    try:
        items = {item.name: item for item in os.scandir(f"{root}/{base}")}
    except FileNotFoundError:
        return
    except OSError as error:
        yield Found(base[:-1] or ".", error=error.strerror)
        return
    if base and not named and (files.is_environment(items) or "CACHEDIR.TAG" in items):
        return
    for name in sorted(items.keys() - _CACHES):
        path = base + name
        if name.casefold() in files.NEVER:
            continue
        # What the built-in trainer is still writing, and its lock.
        if name.startswith(".partial-") or (name == ".lock" and files.OUTPUT_MARKER in items):
            continue
        with contextlib.suppress(FileNotFoundError):
            status, known = items[name].stat(follow_symlinks=False), synced.get(path)
            if stat.S_ISDIR(status.st_mode):
                yield from _below(root, f"{path}/", synced)
            elif stat.S_ISLNK(status.st_mode):
                target = os.readlink(items[name])
                if not known or known.content != files.LINK + target:
                    yield Found(path, link=target)
            elif stat.S_ISREG(status.st_mode) and not (known and _is_as_synced(items[name].path, status, known)):
                yield _file(root, path, status)


def _is_as_synced(path: str, status: os.stat_result, known: Known) -> bool:
    if known.stamp in (files.stamp(status), f"{status.st_size}:{status.st_mtime_ns}"):
        return True
    same_size = known.stamp.startswith(f"{status.st_size}:")
    return same_size and os.access(path, os.R_OK) and files.hash_file(path) == known.content


def _file(root: str, path: str, status: os.stat_result) -> Found:
    if not os.access(f"{root}/{path}", os.R_OK):
        return Found(path, error="Permission denied")
    stamp = f"{status.st_ino}:{files.stamp(status)}" if files.is_stamp_reliable(status) else ""
    return Found(path, status.st_mode & 0o777, status.st_size, status.st_mtime_ns, stamp)


def contents(workdir: str, sizes: dict[str, int]) -> Iterator[dict[str, str] | None]:
    """The SHA-256 of each file's first `sizes[path]` bytes, so that a growing log still matches.

    Files that are gone are left out.
    """
    root, digests = Store(workdir).root, {}
    for path, left in sizes.items():
        digest = hashlib.sha256()
        with contextlib.suppress(OSError), open(f"{root}/{path}", "rb", buffering=0) as file:
            while left and (block := file.read(min(left, files.BLOCK))):
                digest.update(block)
                left -= len(block)
                yield None
            if not left:
                digests[path] = digest.hexdigest()
    yield digests


def flaws(workdir: str, listed: list[Found]) -> dict[str, Flaw]:
    """Which of the `listed` files are not finished: open for writing, changed since they were listed, or cut short."""
    root, writing = Store(workdir).root, _open_for_writing()

    def is_changing(file: Found) -> bool:
        try:
            now = os.stat(f"{root}/{file.path}")
        except OSError:
            return True
        return (now.st_dev, now.st_ino) in writing or (now.st_size, now.st_mtime_ns) != (file.size, file.modified)

    # A writer that is another user's, or on another machine, shows only by going on.
    if ages := [abs(time.time() - file.modified / 1e9) for file in listed if not is_changing(file)]:
        time.sleep(max(0, _QUIET_SECONDS - min(ages)))
    facts = path_facts(root, tuple(file.path for file in listed))
    found: dict[str, Flaw] = {path: "cut-short" for path, fact in facts.items() if fact.damage}
    for file in filter(is_changing, listed):
        found[file.path] = "changing"
    return found


def _open_for_writing() -> set[tuple[int, int]]:
    """The device and inode of each file that a visible process has open for writing."""
    found = set()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            # The link's own permissions are those that the file was opened with.
            if os.lstat(descriptor).st_mode & stat.S_IWUSR:
                status = os.stat(descriptor)
                found.add((status.st_dev, status.st_ino))
    return found


def read(workdir: str, parts: list[Part]) -> Iterator[Batch]:
    yield from read_batches(Store(workdir).root, parts)
