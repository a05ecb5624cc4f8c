"""The shared paths as the script sees them: what has changed there, copying out and putting in. All of it blocks."""

import collections
import contextlib
import dataclasses
import os
import posixpath
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..base.files import flush_folder
from ..model.file_names import is_checkpoint, is_draft, is_log, may_hold_state, series
from ..sync.files import ancestors
from . import formats, listing
from .finished import PATIENCE
from .model import Change, File, Save
from .script import Doings
from .store import CHUNK, Store, sync_file

MAX_FILES = 20_000
_SMALL = 1 << 20
_TRIES = 5
_STEPS_OPEN = 3


@dataclass
class Upset:
    """What the user should hear of: the files that were moved `aside`, and those that were `put_back`.

    It `is_wanted` where the user asked for it.
    """

    aside: list[Path] = field(default_factory=list)
    put_back: list[str] = field(default_factory=list)
    is_wanted: bool = False


class Workdir:
    """`open_files` gives the real paths that this node's ranks have open for writing.

    `left_out` are the crowds of files that are not copied, because the shared paths would hold too many.
    `moving` are the series that count as logs, and `removed` the files of the save that the script has deleted.
    """

    def __init__(
        self, path: Path, roots: tuple[str, ...], node: str, store: Store, open_files: Callable[[], Collection[str]]
    ) -> None:
        self.left_out: set[str] = set()
        self.moving: set[str] = set()
        self.removed: set[str] = set()
        self.written_here: set[str] = set()
        self._path, self._node, self._store, self._open_files = path, node, store, open_files
        self.roots = {root: str(self._at(root)) for root in roots}
        self._found: dict[str, os.stat_result] = {}
        self._seen: dict[str, tuple[Change, float]] = {}
        """Each written file at the last look, and since when it has been like that."""
        self._opened: dict[str, tuple[float, float]] = {}
        """When each open file was first seen, and its date then."""
        self._lost: set[str] = set()
        """The files of the save that someone else has deleted."""
        self._captured: set[str] = set()

    def _at(self, path: str) -> Path:
        return Path.home() / path[2:] if path.startswith("~/") else self._path / path

    def _describe(self, path: str, status: os.stat_result) -> File:
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(self._at(path))
            # The workdir and the home folder differ from node to node.
            if f"{target}/".startswith((f"{self._path}/", *self.roots.values())):
                target = os.path.relpath(target, self._at(path).parent)
            return File(0, 0, link=target, writer=self._node)
        if stat.S_ISDIR(status.st_mode):
            return File(0, 0, writer=self._node, folder=True)
        return File(status.st_size, status.st_mtime_ns // 1000, status.st_mode & 0o777, writer=self._node)

    def _scan(self) -> dict[str, File]:
        while len(found := listing.walk(self.roots, self.left_out)) > MAX_FILES:
            crowds, excess = set(self.left_out), len(found) - MAX_FILES
            for crowd, count in collections.Counter(map(listing.crowd, found)).most_common():
                if excess > 0:
                    crowds.add(crowd)
                    excess -= count
            self.left_out = crowds
        self._found, files = found, {}
        for path, status in found.items():
            with contextlib.suppress(OSError):
                files[path] = self._describe(path, status)
        return files

    def _is_left_out(self, path: str) -> bool:
        return bool(self.left_out) and any(listing.crowd(each) in self.left_out for each in (*ancestors(path), path))

    def digest(self) -> str:
        """The digest of what the last look saw."""
        return listing.digest(self._found, self.moving)

    def last_date(self, paths: Iterable[str]) -> float:
        """When the last of `paths` was written, as the last look saw it."""
        return max((self._found[path].st_ctime for path in paths), default=0.0)

    def is_own(self, path: str) -> bool:
        """Whether what lies at `path` was written on this node. It is quick, and any thread may ask."""
        with contextlib.suppress(OSError):
            file = self._describe(path, self._at(path).stat())
            is_copy = file.looks_like(self._store.placed.get(path)) or file.looks_like(self._store.save.files.get(path))
            return path in self.written_here or not is_copy
        return False

    def written(self, now: float) -> dict[str, Change]:
        """What has been written since the save. Call `changes` next."""
        files, placed, saved = self._scan(), self._store.placed, self._store.save.files
        written = {p: f for p, f in files.items() if not f.looks_like(placed.get(p)) and not f.looks_like(saved.get(p))}
        held_open = self._open_files() if written else ()
        seen = {}
        for path, file in written.items():
            is_open = bool(held_open) and os.path.realpath(self._at(path)) in held_open
            change, since = self._seen.get(path) or (Change(None), now)
            if file != change.file or is_open != change.open:
                is_checked = file.has_contents and not is_log(path)
                whole, needs = formats.inspect(self._at(path)) if is_checked else (True, ())
                change, since = Change(file, whole, needs, is_open), now
            seen[path] = change, since
        self._seen = seen
        given_up = self._given_up(now)
        return {path: change for path, (change, _) in seen.items() if given_up.isdisjoint((*ancestors(path), path))}

    def _given_up(self, now: float) -> set[str]:
        """The new files that the script began and left unfinished. They must not hold up its later saves.

        A new folder goes with its unfinished checkpoint, unless the script went on writing to it later.
        """
        last_write: dict[str, float] = collections.defaultdict(float)
        for path, (_, since) in self._seen.items():
            for folder in ancestors(path):
                last_write[folder] = max(last_write[folder], since)
        given_up = set()
        for path, (change, since) in self._seen.items():
            is_broken = change.whole is False or (is_draft(path) and change.file and change.file.has_contents)
            if is_broken and now - since > PATIENCE and path not in self._store.save.files and not change.open:
                is_new = (folder := posixpath.dirname(path)) in self._seen and folder not in self.roots
                given_up.add(
                    folder if is_new and is_checkpoint(path) and last_write[folder] - since < PATIENCE else path
                )
        return given_up

    def changes(self, written: Mapping[str, Change], doings: Doings, now: float) -> dict[str, Change]:
        """`written` and the deletions, each with what `doings`, which were heard after that look, say of it."""
        placed, saved = self._store.placed, self._store.save.files
        gone = {path for path in placed.keys() - self._found.keys() if not self._is_left_out(path)}
        self.removed = {p for p in gone if p in self.removed or not doings.removed.isdisjoint(("", *ancestors(p), p))}
        self._lost = gone - self.removed
        # Deleting a node's own version of a file leaves the save's version alone.
        changes = {p: Change(None, by_script=p in self.removed) for p in gone if placed[p].looks_like(saved.get(p))}
        held_open = (path for path, change in written.items() if change.open and not is_checkpoint(path))
        self._opened = {path: self._opened.get(path, (now, self._found[path].st_ctime)) for path in held_open}
        for path, change in written.items():
            status, is_side_file = self._found[path], False
            # A file that stays open while the ranks step is a log or a database, whatever its name.
            if (opened := self._opened.get(path)) and (not doings.steps or doings.step_at(opened[1]) < doings.steps):
                is_side_file = status.st_size < _SMALL
                # With few steps or none, it may as well be part of saves that take long to write.
                outlasts_steps = doings.steps - doings.step_at(opened[1]) >= _STEPS_OPEN
                if now - opened[0] > PATIENCE and (outlasts_steps or not may_hold_state(path)):
                    self.moving.add(series(path))
            is_moving = series(path) in self.moving
            if is_log(path) or (is_moving and change.whole is not False):
                changes[path] = dataclasses.replace(change, loose=True)
            elif not (is_side_file or is_moving):
                changes[path] = dataclasses.replace(change, step=doings.step_at(status.st_ctime))
        return changes

    def flush(self, paths: Iterable[str]) -> None:
        """Before this, a power failure can leave a file with the right size and time, and the wrong contents."""
        for path in paths:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                sync_file(self._at(path))

    def capture(self, wanted: Mapping[str, File]) -> dict[str, File]:
        """Copy files into the store. Returns the versions copied, without any file that changed meanwhile."""
        self._store.discard(self._captured - {file.blob(path) for path, file in wanted.items()})
        captured = {}
        for path, file in wanted.items():
            if self._store.has(path, file):
                captured[path] = file
                continue
            for _ in range(_TRIES):
                with contextlib.suppress(FileNotFoundError, _Changed):
                    captured[path] = self._copy_out(path, file)
                    break
        self._captured = {file.blob(path) for path, file in captured.items()}
        return captured

    def _copy_out(self, path: str, wanted: File) -> File:
        source = self._at(path)
        file = self._describe(path, source.stat())
        # A later version of a loose file will do, unless it has only just been emptied.
        if file != wanted and not (file.size and (is_log(path) or series(path) in self.moving)):
            raise _Changed
        if not self._store.has(path, file):
            self._store.require_room(file.size)
            with self._store.write(file.blob(path)) as draft:
                shutil.copyfile(source, draft)
                has_grown = is_log(path) and draft.stat().st_size >= file.size
                if not has_grown and file != self._describe(path, source.stat()):
                    raise _Changed
                os.truncate(draft, file.size)
        return file

    def read_early(self, path: str, file: File) -> Iterator[bytes]:
        """`file` from where the script wrote it, and from the store once it is there. Fails if it changes first."""
        start = 0
        with contextlib.suppress(FileNotFoundError), self._at(path).open("rb") as original:
            while not self._store.has(path, file) and (chunk := original.read(CHUNK)):
                if file != self._describe(path, os.fstat(original.fileno())):
                    break
                start += len(chunk)
                yield chunk
        yield from self._store.read(path, file, start)

    def adopt(self, save: Save, own: Mapping[str, File], training: bool, committed: Callable[[], object]) -> Upset:
        """Commit `save`, and make the shared paths match it. `own` are the files here that it was made from.

        While `training`, whatever the ranks have touched is left alone. Otherwise it is moved aside.
        """
        self._store.flush(save)
        self.flush(own)
        held, placed, files = self._store.save, self._store.placed | dict(own), self._scan()
        written_here = self.written_here | {path for path, file in own.items() if not file.folder}
        self.written_here = written_here if training else set()
        untouched = {path for path, file in files.items() if file.looks_like(placed.get(path))}
        # No store has the contents of these. Another node's version of the same file went into the save.
        rivals = {
            p for p in untouched if placed[p] not in (held.files.get(p), save.files.get(p)) and not files[p].folder
        }
        # What a rank adds to a log that was replaced under it would be lost.
        held_open = self._open_files() if training else ()
        due = {}
        for path, file in save.files.items():
            present = files.get(path)
            if (path in untouched and placed[path] == file) or self._is_left_out(path):
                continue
            if file.looks_like(present) and (training or self._lives_on(path, files[path], file)):
                placed[path] = file
                continue
            is_open = bool(held_open) and os.path.realpath(self._at(path)) in held_open
            is_old_copy = path in untouched and path not in written_here and not is_open
            is_lacking = not present and (path in self._lost or not file.looks_like(placed.get(path)))
            if not training or is_old_copy or is_lacking:
                due[path] = file
        # A node that writes the same files as another deletes them by itself too, and would fail if they were gone.
        surplus = (untouched - rivals if training else files.keys()) - save.files.keys()
        upset = Upset(put_back=sorted(self._lost & due.keys()))
        if not training:
            has_strayed = held.version.id not in ("", save.version.id, *save.ancestors)
            in_the_way = (path for path in surplus | (due.keys() & files.keys()) if not files[path].folder)
            rivals |= {path for path, file in due.items() if is_log(path) or path in written_here}
            only_here = (path for path in in_the_way if has_strayed or path in rivals or path not in untouched)
            # Before the commit, after which these would pass for changes to the new save.
            upset.aside = self._move_aside(p for p in only_here if not self._lives_on(p, files[p], due.get(p)))
        self._store.commit(save, placed)
        committed()
        self._put(due, surplus, files if training else None)
        placed = {
            path: file for path, file in (placed | due).items() if path in save.files or os.path.lexists(self._at(path))
        }
        self._store.commit(save, placed)
        self._lost -= due.keys()
        return upset

    def set_aside(self) -> Upset:
        """Move everything under the shared paths to `.rankdeck/kept`."""
        folders = {root: place for root, place in self.roots.items() if os.path.isdir(place)}
        inside = [f"{root}/{name}" for root, place in folders.items() for name in os.listdir(place)]
        files = [root for root, place in self.roots.items() if root not in folders and os.path.lexists(place)]
        self._store.commit(self._store.save, {})
        self.left_out = set()
        return Upset(aside=self._move_aside([*inside, *files]), is_wanted=True)

    def _move_aside(self, paths: Iterable[str]) -> list[Path]:
        aside = self._path / ".rankdeck/kept" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        moved = []
        for path in sorted(paths):
            (target := aside / path.replace("~/", "home/", path.startswith("~/"))).parent.mkdir(
                parents=True, exist_ok=True
            )
            (aside.parent / ".gitignore").write_text("*\n")
            moved.append(Path(shutil.move(self._at(path), target, copy_function=shutil.copyfile)))
        return moved

    def _lives_on(self, path: str, old: File, new: File | None) -> bool:
        """Whether `new` is `old`, or `old` with more at its end."""
        if not (new and new.has_contents and old.has_contents):
            return old.looks_like(new)
        with self._at(path).open("rb") as before, self._store.blob(new.blob(path)).open("rb") as after:
            return all(chunk == after.read(len(chunk)) for chunk in iter(lambda: before.read(CHUNK), b""))

    def _put(self, due: dict[str, File], surplus: Collection[str], expected: Mapping[str, File] | None) -> None:
        """Copy first and rename afterwards, so that a folder appears all but at once.

        With `expected`, a path that the ranks have touched meanwhile is left alone, and taken out of `due`.
        """
        if expected is None:
            folders = (self._at(path) for path, status in self._found.items() if stat.S_ISDIR(status.st_mode))
            for folder in {*folders, *(self._at(root).parent for root in self.roots)}:
                for left_by_a_crash in folder.glob(f"{listing.DRAFT}*"):
                    left_by_a_crash.unlink(missing_ok=True)
        drafts: dict[str, Path] = {}
        try:
            for path, file in due.items():
                if not file.folder:
                    # Near the target, as a folder may be a link to another disk.
                    near = next(folder for folder in self._at(path).parents if folder.is_dir())
                    drafts[path] = near / f"{listing.DRAFT}{secrets.token_hex(8)}"
                    self._write_draft(drafts[path], path, file)
            present = self._scan()
            for path in sorted(surplus, reverse=True):
                if path in present and (expected is None or expected[path] == present[path]):
                    self._remove(path)
            for path in sorted(due):
                if expected is not None and present.get(path) != expected.get(path):
                    del due[path]
                elif due[path].folder:
                    if path in present and not present[path].folder:
                        self._remove(path)
                    self._at(path).mkdir(parents=True, exist_ok=True)
                else:
                    if path in present and present[path].folder:
                        self._remove(path)
                    self._at(path).parent.mkdir(parents=True, exist_ok=True)
                    drafts[path].replace(self._at(path))
            for folder in {self._at(path).parent for path in due}:
                flush_folder(folder)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)

    def _write_draft(self, draft: Path, path: str, file: File) -> None:
        if file.link:
            draft.symlink_to(file.link)
            return
        shutil.copyfile(self._store.blob(file.blob(path)), draft)
        os.utime(draft, ns=(file.mtime * 1000, file.mtime * 1000))
        sync_file(draft)
        # A Windows drive under WSL2 may refuse this.
        with contextlib.suppress(PermissionError):
            draft.chmod(file.mode)

    def _remove(self, path: str) -> None:
        """Remove a file, or a folder if it is empty. A shared folder itself stays, and so does a link to a folder."""
        if not stat.S_ISDIR(self._found[path].st_mode):
            self._at(path).unlink(missing_ok=True)
        elif path not in self.roots:
            with contextlib.suppress(OSError):
                self._at(path).rmdir()


class _Changed(Exception):
    """The file is no longer the version that was to be copied."""
