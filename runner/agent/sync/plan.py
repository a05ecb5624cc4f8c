"""Compares the project, the manifest and the workdir, and decides what to do. It changes nothing."""

import os
import stat
from collections.abc import Iterator
from typing import Literal, NamedTuple

from . import files
from .files import FOLDER, LINK
from .listing import EVERYTHING, SET_ASIDE, ListedFile, Listing
from .store import Known

Reason = Literal["edited", "foreign", "in-the-way", "deleted", "unsteady", "missing"]
"""Why a file is not as at its source: changed here since it was copied, never copied, held back by something in
its place, changed here and gone there, changed there during the copy, or just not here."""


class Write(NamedTuple):
    """A file to put in place. `replaces` is the stamp of sync's own file at that path, if there is one."""

    entry: ListedFile
    replaces: str | None


class SyncPlan:
    """The steps that would make a folder match a listing.

    `known` is the manifest before the steps. What is `displaced` goes to the backups first.
    """

    def __init__(self, root: str, listing: Listing, manifest: dict[str, Known], overwrite: bool) -> None:
        self.known = dict(manifest)
        self.writes: list[Write] = []
        self.modes: list[ListedFile] = []
        self.removals: dict[str, str] = {}
        self.displaced: set[str] = set()
        self.spared: list[str] = []
        """Files that have just left the project, but stay here."""
        self.differences: dict[str, Reason] = {}
        self._root, self._overwrite = root, overwrite
        self._obstacles: dict[str, str | None] = {"": None}
        self._linked: dict[str, list[ListedFile]] = {}
        wanted = {entry.path for entry in listing.entries}
        self.folders = {
            *(entry.path for entry in listing.entries if entry.content == FOLDER),
            *(above for folder in set(map(files.parent, wanted)) for above in (folder, *files.ancestors(folder))),
        }
        kept, ignored = set(listing.kept), set(listing.ignored)
        for path in manifest.keys() - wanted:
            if EVERYTHING not in kept and not files.within(path, kept):
                self._retire(path, files.within(path, ignored))
        if SET_ASIDE in kept:
            self.displaced |= {path for path in self.removals if self.known[path].content != FOLDER}
        for entry in listing.entries:
            self._provide(entry)
        for link in self._linked.keys() & self.displaced:
            self.writes += [Write(entry, None) for entry in self._linked.pop(link)]

    @property
    def whole(self) -> bool:
        """Whether the manifest covers every entry. If so, comparing stamps is enough to show that nothing changed."""
        return not self.differences and not self._linked

    @property
    def changes(self) -> int:
        return len(self.writes) + len(self.modes) + len(self.removals) + len(self.displaced)

    def copies(self) -> Iterator[tuple[Write, int]]:
        """Each write, with the number of earlier ones that have the same content."""
        counts: dict[str, int] = {}
        for write in self.writes:
            counts[write.entry.content] = copy = counts.get(write.entry.content, -1) + 1
            yield write, copy

    def _obstacle(self, folder: str) -> str | None:
        """The topmost part of `folder` that exists and is no real folder. Nothing is changed through a link."""
        if folder not in self._obstacles:
            found = self._obstacle(files.parent(folder))
            status = None if found else files.status_of(f"{self._root}/{folder}")
            self._obstacles[folder] = folder if status and not stat.S_ISDIR(status.st_mode) else found
        return self._obstacles[folder]

    def _content(self, path: str, status: os.stat_result, size: int | None = None) -> str | None:
        """The content of the file at `path`.

        None if sync did not leave it and its size is not `size`, so it must differ.
        """
        known = self.known.get(path)
        if stat.S_ISDIR(status.st_mode):
            return FOLDER
        if known and known.stamp == files.stamp(status):
            return known.content
        if stat.S_ISLNK(status.st_mode):
            return LINK + os.readlink(f"{self._root}/{path}")
        plausible = status.st_size == size or (known and known.stamp.startswith(f"{status.st_size}:"))
        try:
            return files.hash_file(f"{self._root}/{path}") if plausible and stat.S_ISREG(status.st_mode) else None
        except (PermissionError, FileNotFoundError):
            return None

    def _retire(self, path: str, ignored: bool) -> None:
        """Decide about a file that is no longer listed. It goes only if sync wrote it and the user deleted it."""
        known = self.known[path]
        status = None if self._obstacle(files.parent(path)) else files.status_of(f"{self._root}/{path}")
        if not status or (known.content == FOLDER and path in self.folders):
            del self.known[path]
        elif ignored or not (known.written or known.content == FOLDER):
            self._spare(path, status, ignored)
        elif self._content(path, status) == known.content:
            self.removals[path] = files.stamp(status)
        elif not files.is_source(path):
            # It is the node's own now, as any other output is.
            del self.known[path]
        elif self._overwrite:
            self.displaced.add(path)
        else:
            self.differences[path] = "deleted"

    def _spare(self, path: str, status: os.stat_result, ignored: bool) -> None:
        """Leave a file to the node for good. An ignored one stays in the manifest, so that `pull` passes it over."""
        known = self.known.pop(path)
        if known.content != FOLDER and (known.written or not ignored):
            self.spared.append(path)
        if ignored and known.stamp == files.stamp(status):
            self.known[path] = known._replace(written=False)

    def _provide(self, entry: ListedFile) -> None:
        path = entry.path
        obstacle = self._obstacle(files.parent(path))
        status = None if obstacle in self.removals else files.status_of(f"{self._root}/{path}")
        content = status and self._content(path, status, entry.size)
        known = self.known.get(path)
        if obstacle and obstacle not in self.removals:
            # A link to the same files elsewhere, such as on a bigger disk, serves as well.
            if content == entry.content:
                self._linked.setdefault(obstacle, []).append(entry)
            else:
                self._contest(entry, obstacle, "in-the-way")
        elif not status:
            self.writes.append(Write(entry, None))
        elif content == entry.content:
            self._adopt(entry, status, known)
        elif content == FOLDER and self._will_be_empty(path):
            self.writes.append(Write(entry, None))
        elif content == FOLDER:
            self._contest(entry, path, "in-the-way")
        elif known and content == known.content:
            self.writes.append(Write(entry, files.stamp(status)))
        elif self._links_to_same(entry, known):
            self._linked.setdefault(path, []).append(entry)
        else:
            self._contest(entry, path, "edited" if known else "foreign")

    def _links_to_same(self, entry: ListedFile, known: Known | None) -> bool:
        """Whether the node has a link of its own that leads to what `entry` holds."""
        full = f"{self._root}/{entry.path}"
        if entry.content == FOLDER:
            return os.path.isdir(full)
        if known or not (os.path.islink(full) and os.path.isfile(full) and os.access(full, os.R_OK)):
            return False
        return os.path.getsize(full) == entry.size and files.hash_file(full) == entry.content

    def _adopt(self, entry: ListedFile, status: os.stat_result, known: Known | None) -> None:
        stamp = files.stamp(status)
        if not (known and known.stamp == stamp) and not files.is_stamp_reliable(status):
            stamp = f"{status.st_size}:"
        written = bool(known and known.written and known.content == entry.content)
        # A mode that was changed on the node stays until the project's changes.
        mode = known.mode if known else status.st_mode & 0o777
        if files.is_file(entry.content) and mode != entry.mode:
            self.modes.append(entry)
        self.known[entry.path] = Known(entry.content, mode, stamp, written)

    def _contest(self, entry: ListedFile, rival: str, reason: Reason) -> None:
        if self._overwrite:
            self.displaced.add(rival)
            self.writes.append(Write(entry, None))
        else:
            self.differences[entry.path] = reason

    def _will_be_empty(self, folder: str) -> bool:
        return all(
            item.name == "__pycache__" or self._will_be_empty(f"{folder}/{item.name}")
            if item.is_dir(follow_symlinks=False)
            else f"{folder}/{item.name}" in self.removals
            for item in list(os.scandir(f"{self._root}/{folder}"))
        )
