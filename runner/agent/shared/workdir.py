"""The shared paths as the script sees them: what has changed there, copying out and putting in. All of it blocks."""

import contextlib
import dataclasses
import errno
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from . import formats
from .model import Change, File, Save
from .store import CHUNK, Store, sync_file, sync_folder

MAX_FILES = 20_000
_DRAFT = ".rankdeck-draft-"
_COPY_AT_ONCE = 64 << 20
_TRIES = 5


class Workdir:
    """`open_files` gives the real paths that this node's ranks have open for writing."""

    def __init__(
        self, path: Path, roots: tuple[str, ...], node: str, store: Store, open_files: Callable[[], Collection[str]]
    ) -> None:
        self._path, self._roots, self._node, self._store, self._open_files = path, roots, node, store, open_files
        self._seen: dict[str, tuple[Change, float, float]] = {}
        """Each change at the last look, with when it last and first changed."""
        self._captured: set[str] = set()
        self._written_here: set[str] = set()

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Everything under the shared paths, folders first. A shared path may itself be a link to a folder."""
        pending = list(self._roots)
        for count, path in enumerate(pending):
            if count > MAX_FILES:
                raise OSError(errno.E2BIG, f"they hold over {MAX_FILES:,} files; list data under `inputs` instead")
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                full = self._path / path
                status = full.stat() if path in self._roots and full.is_dir() else full.lstat()
                yield path, status
                if stat.S_ISDIR(status.st_mode):
                    pending += [f"{path}/{name}" for name in os.listdir(full) if name != ".rankdeck"]

    def _describe(self, path: str, status: os.stat_result) -> File:
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(self._path / path)
            # The workdir differs from node to node.
            if target.startswith(f"{self._path}/"):
                target = os.path.relpath(target, (self._path / path).parent)
            return File(0, 0, link=target, writer=self._node)
        return File(status.st_size, status.st_mtime_ns // 1000, status.st_mode & 0o777, writer=self._node)

    def _scan(self) -> dict[str, File]:
        files = {}
        for path, status in self._walk():
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and _DRAFT not in path:
                with contextlib.suppress(FileNotFoundError):
                    files[path] = self._describe(path, status)
        return files

    def changes(self, now: float) -> dict[str, Change]:
        files, placed, saved = self._scan(), self._store.placed, self._store.save.files
        written = {p: f for p, f in files.items() if not f.looks_like(placed.get(p)) and not f.looks_like(saved.get(p))}
        held_open = self._open_files() if written else ()
        # A script that names each save anew and deletes the last is rewriting too.
        replaced = {formats.series(path): seen[0].rewrites for path, seen in self._seen.items() if path not in files}
        seen = {}
        for path, file in written.items():
            before, changed_at, first_at = self._seen.get(path) or (
                Change(None, rewrites=replaced.get(formats.series(path), 0)),
                now,
                now,
            )
            is_open = os.path.realpath(self._path / path) in held_open
            if file.looks_like(before.file) and is_open == before.open:
                change = before
            else:
                whole, needs = (True, ()) if file.link else formats.inspect(self._path / path)
                is_finished = not is_open and whole is not False
                change, changed_at = Change(file, whole, needs, is_open, rewrites=before.rewrites + is_finished), now
            seen[path] = change, changed_at, first_at
        self._seen = seen
        return {path: Change(None) for path in placed.keys() & saved.keys() - files.keys()} | {
            path: dataclasses.replace(change, age=now - changed_at, waited=now - first_at)
            for path, (change, changed_at, first_at) in seen.items()
        }

    def capture(self, wanted: Mapping[str, File]) -> dict[str, File]:
        """Copy files into the store. Returns the versions copied, without any file that is being written."""
        self._store.discard(self._captured - {file.blob(path) for path, file in wanted.items()})
        captured = {}
        for path, file in wanted.items():
            if self._store.has(path, file):
                captured[path] = file
                continue
            for _ in range(_TRIES):
                with contextlib.suppress(FileNotFoundError, _Changed):
                    captured[path] = self._copy_out(path)
                    break
        self._captured = {file.blob(path) for path, file in captured.items()}
        return captured

    def _copy_out(self, path: str) -> File:
        source = self._path / path
        with source.open("rb") as original:
            file = self._describe(path, os.fstat(original.fileno()))
            if self._store.has(path, file):
                return file
            self._store.require_room(file.size)
            with self._store.write(file.blob(path)) as copy:
                copied = 0
                while sent := os.sendfile(
                    copy.fileno(), original.fileno(), copied, min(file.size - copied, _COPY_AT_ONCE)
                ):
                    copied += sent

                is_open = not formats.is_log(path) and os.path.realpath(source) in self._open_files()
                unchanged = file.looks_like(self._describe(path, os.fstat(original.fileno())))
                if copied < file.size or is_open or not (unchanged or formats.is_log(path)):
                    raise _Changed
        return file

    def read_early(self, path: str, file: File) -> Iterator[bytes]:
        """`file` from where the script wrote it, and from the store once it is there. Fails if it changes first."""
        start = 0
        with contextlib.suppress(FileNotFoundError), (self._path / path).open("rb") as original:
            while not self._store.has(path, file) and (chunk := original.read(CHUNK)):
                if not file.looks_like(self._describe(path, os.fstat(original.fileno()))):
                    break
                start += len(chunk)
                yield chunk
        yield from self._store.read(path, file, start)

    def adopt(self, save: Save, own: Mapping[str, File], training: bool, committed: Callable[[], object]) -> list[Path]:
        """Commit `save`, and make the shared paths match it. `own` are the files here that it was made from.

        While `training`, whatever the ranks have touched is left alone. Otherwise it is moved aside; returns where to.
        """
        self._store.flush(save)
        # Before that, a power failure can leave a file with the right size and time, and the wrong contents.
        for path in (path for path, file in own.items() if not file.link):
            with contextlib.suppress(FileNotFoundError):
                sync_file(self._path / path)
        held = self._store.save.version
        left_behind = held != save.version and not (held == save.parent and self._node in save.members)
        placed = self._store.placed | dict(own)
        self._written_here = self._written_here | own.keys() if training else set()
        self._seen = {path: seen for path, seen in self._seen.items() if path not in own}
        files = self._scan()
        untouched = {path for path, file in files.items() if file.looks_like(placed.get(path))}
        due = {}
        for path, file in save.files.items():
            if path in untouched and placed[path].blob(path) == file.blob(path):
                continue
            looks_right = path not in untouched and file.looks_like(files.get(path))
            if looks_right and (training or self._lives_on(path, files[path], file)):
                placed[path] = file
            elif not training or (path in untouched - self._written_here) or (path not in files and path not in placed):
                due[path] = file
        surplus = (untouched if training else files.keys()) - save.files.keys()
        aside = self._path / ".rankdeck/kept" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        kept = []
        # Before the commit, after which these would pass for changes to the new save.
        for path in () if training else sorted(surplus | (due.keys() & files.keys())):
            is_only_copy = left_behind or path not in untouched or (formats.is_log(path) and path in due)
            if is_only_copy and not self._lives_on(path, files[path], due.get(path)):
                (aside / path).parent.mkdir(parents=True, exist_ok=True)
                (aside.parent / ".gitignore").write_text("*\n")
                kept.append(Path(shutil.move(self._path / path, aside / path)))
                placed.pop(path, None)
        self._store.commit(save, placed)
        committed()
        self._put(due, surplus, files if training else None)
        if not training:
            self._tidy()
        self._store.commit(save, {path: file for path, file in (placed | due).items() if path in save.files})
        return kept

    def _lives_on(self, path: str, old: File, new: File | None) -> bool:
        """Whether `new` is `old`, or `old` with more at its end."""
        if not new or old.link or new.link:
            return bool(new and old.link == new.link)
        with (self._path / path).open("rb") as before, self._store.blob(new.blob(path)).open("rb") as after:
            return all(chunk == after.read(len(chunk)) for chunk in iter(lambda: before.read(CHUNK), b""))

    def _put(self, due: dict[str, File], surplus: Collection[str], expected: Mapping[str, File] | None) -> None:
        """Copy first and rename afterwards, so that a folder appears all but at once.

        With `expected`, a path that the ranks have touched meanwhile is left alone, and taken out of `due`.
        """
        drafts: dict[str, Path] = {}
        try:
            for path, file in due.items():
                root = next(root for root in self._roots if f"{path}/".startswith(f"{root}/"))
                # Beside the target: a shared path may lie on another disk.
                folder = (self._path / root).parent if path == root else self._path / root
                folder.mkdir(parents=True, exist_ok=True)
                drafts[path] = folder / f"{_DRAFT}{secrets.token_hex(8)}"
                self._write_draft(drafts[path], path, file)
            present = self._scan() if expected is not None else {}
            for path in surplus:
                if expected is None or expected[path].looks_like(present.get(path)):
                    self._remove(path)
            for path, draft in drafts.items():
                if expected is not None and present.get(path) != expected.get(path):
                    del due[path]
                    continue
                (self._path / path).parent.mkdir(parents=True, exist_ok=True)
                draft.replace(self._path / path)
            for folder in {(self._path / path).parent for path in due}:
                sync_folder(folder)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)

    def _write_draft(self, draft: Path, path: str, file: File) -> None:
        if file.link:
            draft.symlink_to(file.link)
            return
        shutil.copyfile(self._store.blob(file.blob(path)), draft)
        with draft.open("rb") as copy:
            os.fchmod(copy.fileno(), file.mode)
            os.utime(copy.fileno(), ns=(file.mtime * 1000, file.mtime * 1000))
            os.fsync(copy.fileno())

    def _remove(self, path: str) -> None:
        """Remove a file, and the folders that this leaves empty."""
        (self._path / path).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            while path not in self._roots and (path := os.path.dirname(path)) not in self._roots:
                (self._path / path).rmdir()

    def _tidy(self) -> None:
        """Remove drafts that a crash left, and empty numbered folders, which a script would take for checkpoints."""
        for root in self._roots:
            for draft in (self._path / root).parent.glob(f"{_DRAFT}*"):
                draft.unlink(missing_ok=True)
        for path, status in reversed(list(self._walk())):
            with contextlib.suppress(OSError):
                if _DRAFT in path:
                    (self._path / path).unlink()
                elif stat.S_ISDIR(status.st_mode) and path not in self._roots and re.search(r"\d", path):
                    (self._path / path).rmdir()


class _Changed(Exception):
    """The file was written to while it was being copied."""
