"""Reads the project's files, as far as they are new, to tell what they hold."""

import functools
import hashlib
import os
import stat
from collections.abc import Callable, Iterable

from ..agent.sync import files, listing
from ..agent.sync.listing import ListedFile, Listing
from .cache import Cache
from .project import Tree, unreadable

# Below these, reading everything is quicker than loading the cache.
_FEW_FILES, _FEW_BYTES = 100, 1 << 20


class Contents:
    """The entries at `paths` of the project. `unread` are the files that `read` has to open."""

    def __init__(self, project: Tree, paths: Iterable[str]) -> None:
        if project.errors:
            raise unreadable(project.errors[0])
        self._project = project
        self._found = found = {path: project.found[path] for path in paths}
        small = len(found) < _FEW_FILES and sum(status.st_size for status in found.values()) < _FEW_BYTES
        whole = len(found) == len(project.found)
        self._cache = None if small else Cache("contents", project.root, project.exclude, whole)
        self._keys = {
            path: f"{status.st_ino}:{files.stamp(status)}:{path}"
            for path, status in found.items()
            if stat.S_ISREG(status.st_mode)
        }
        self._stored = self._cache.stored if self._cache else {}
        self.unread = {path: found[path].st_size for path, key in self._keys.items() if key not in self._stored}
        self.entries: list[ListedFile] = []
        self.version = ""

    def read(self, advance: Callable[[int], None]) -> None:
        """Fill in `entries` and `version`. `advance` hears of each block read, and may raise to give up."""
        version = hashlib.sha256(ascii(self._project.kept).encode())
        try:
            for path, status in self._found.items():
                try:
                    entry = self._entry(path, status, advance)
                except FileNotFoundError:
                    continue
                self.entries.append(entry)
                version.update(os.fsencode(f"{path}\0{entry.content}\0{entry.mode}\0"))
        except OSError as error:
            raise unreadable(error) from None
        if self._cache:
            self._cache.save()
        self.version = version.hexdigest()[:32]

    def _entry(self, path: str, status: os.stat_result, advance: Callable[[int], None]) -> ListedFile:
        if not (key := self._keys.get(path)):
            is_link = stat.S_ISLNK(status.st_mode)
            content = files.LINK + os.readlink(f"{self._project.root}/{path}") if is_link else files.FOLDER
            return ListedFile(path, content, 0, 0)
        if key in self._stored:
            content, size, lasting = self._stored[key], status.st_size, True
        else:
            lasting = files.is_stamp_reliable(status)
            content, size = files.measure(f"{self._project.root}/{path}", advance)
        if self._cache and lasting:
            self._cache.used[key] = content
        return ListedFile(path, content, status.st_mode & 0o777, size)

    @functools.cached_property
    def packed(self) -> bytes:
        return listing.pack(Listing(self.entries, self._project.kept, self._project.ignored))

    @functools.cached_property
    def packed_sources(self) -> bytes:
        return listing.pack(Listing([entry for entry in self.entries if files.is_source(entry.path)], [], []))
