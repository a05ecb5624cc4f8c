"""Moves staged files into the workdir. It decides afresh, so nothing written since they were staged is lost."""

import contextlib
import errno
import json
import os
import shutil
import stat
import time
from collections.abc import Mapping

from ..base.files import PARTIAL, write_whole
from ..base.wire import Refusal
from . import files, listing
from .files import FOLDER, LINK
from .listing import ListedFile
from .plan import SyncPlan, Write
from .store import FORMAT, Known, Manifest, Store


def stage(store: Store, version: str, packed: bytes, overwrite: bool, accepted: list[str]) -> None:
    """Store what a later `commit` needs. `accepted` are the differences that the operator has been told of."""
    terms = {"format": FORMAT, "overwrite": overwrite, "accepted": accepted}
    write_whole(store.stage(version), json.dumps(terms).encode() + b"\n" + packed)


def commit(workdir: str, token: str) -> None:
    """Move in the files that were staged under `token`. Raises Refusal if a Python file changed meanwhile."""
    store = Store(workdir)
    with store.changing():
        manifest = store.read_manifest()
        try:
            with open(store.stage(token), "rb") as file:
                terms, project = json.loads(file.readline()), listing.unpack(file.read())
        except FileNotFoundError:
            # Nodes that share a folder each come with the same token.
            if manifest.version == token:
                return
            raise Refusal(f"The files staged in {store.folder} are gone.", "Restart again.") from None
        plan = SyncPlan(store.root, project, manifest.files, terms["overwrite"])
        Mover(store, plan).move_in(token)
        os.unlink(store.stage(token))
    if late := sorted(filter(files.is_source, plan.differences.keys() - terms["accepted"])):
        raise Refusal(
            f"{', '.join(late[:5])} changed in {store.root} during the restart, and was left alone.",
            "`rankdeck sync --overwrite` replaces it and keeps a backup.",
        )


class Mover:
    """Carries out a plan while the store is locked. Files that it must leave alone join the plan's differences."""

    def __init__(self, store: Store, plan: SyncPlan, modified: Mapping[str, int] | None = None) -> None:
        self._store, self._plan, self._modified = store, plan, modified or {}
        self._made = {""}
        self.backup = ""
        self.written = self.removed = 0

    def move_in(self, version: str) -> None:
        plan, finished = self._plan, False
        try:
            for path in plan.displaced:
                self._back_up(path)
            for path, stamp in plan.removals.items():
                self._remove(path, stamp)
            self._forget_bytecode([*plan.removals, *plan.displaced, *(write.entry.path for write in plan.writes)])
            self._prune()
            for write, copy in plan.copies():
                self._write(write, self._store.object(write.entry.content, copy))
            for entry in plan.modes:
                self._set_mode(entry)
            finished = True
        finally:
            whole = finished and plan.whole
            self._store.write_manifest(Manifest(plan.known, version if finished else "", whole))

    def _full(self, path: str) -> str:
        return f"{self._store.root}/{path}"

    def _back_up(self, path: str) -> None:
        if not self.backup:
            self.backup = f"{self._store.folder}/backups/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        os.makedirs(f"{self.backup}/{files.parent(path)}", exist_ok=True)
        shutil.move(self._full(path), f"{self.backup}/{path}")
        self._plan.known.pop(path, None)

    def _remove(self, path: str, stamp: str) -> None:
        status = files.status_of(self._full(path))
        if status and not stat.S_ISDIR(status.st_mode):
            if files.stamp(status) != stamp:
                self._plan.differences[path] = "deleted"
                return
            os.unlink(self._full(path))
            self.removed += 1
        self._plan.known.pop(path, None)

    def _forget_bytecode(self, paths: list[str]) -> None:
        modules: dict[str, set[str]] = {}
        for path in filter(files.is_source, paths):
            folder, _, name = path.rpartition("/")
            modules.setdefault(folder, set()).add(name.partition(".")[0])
        for folder, names in modules.items():
            cache = os.path.normpath(f"{os.path.realpath(self._store.root)}/{folder}/__pycache__")
            if os.path.isdir(cache) and os.path.realpath(cache) == cache:
                with contextlib.suppress(OSError):
                    for name in os.listdir(cache):
                        if name.endswith(".pyc") and name.partition(".")[0] in names:
                            os.unlink(f"{cache}/{name}")
                    os.rmdir(cache)

    def _prune(self) -> None:
        """Remove the folders that have become empty. They would still import, as namespace packages."""
        emptied = {folder for path in self._plan.removals for folder in (path, *files.ancestors(path))}
        for folder in sorted(emptied - self._plan.folders, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(self._full(folder))

    def _make_folder(self, folder: str) -> bool:
        """Create `folder` and its parents. False if a file or link is in the way."""
        if folder not in self._made and self._make_folder(files.parent(folder)):
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._full(folder))
            if stat.S_ISDIR(os.lstat(self._full(folder)).st_mode):
                self._made.add(folder)
        return folder in self._made

    def _write(self, write: Write, waiting: str) -> None:
        entry, full = write.entry, self._full(write.entry.path)
        if files.is_file(entry.content) and not files.has_size(waiting, entry.size):
            self._plan.differences[entry.path] = "unsteady"
            return
        if not self._make_folder(files.parent(entry.path)):
            self._plan.differences[entry.path] = "in-the-way"
            return
        present = files.status_of(full)
        if present and stat.S_ISDIR(present.st_mode):
            _remove_hollow(full)
        elif present and files.stamp(present) != write.replaces:
            self._plan.differences[entry.path] = "edited"
            return
        if entry.content == FOLDER:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(full)
            os.mkdir(full)
        else:
            self._place(entry, waiting, present)
            self.written += 1
        self._plan.known[entry.path] = Known(entry.content, entry.mode, files.stamp(os.lstat(full)), True)

    def _place(self, entry: ListedFile, waiting: str, present: os.stat_result | None) -> None:
        if entry.content.startswith(LINK):
            waiting = f"{self._store.objects}/{os.urandom(8).hex()}"
            os.symlink(entry.content.removeprefix(LINK), waiting)
        else:
            # Finer than the file system's clock, so that even an immediate write changes the stamp.
            now = self._modified.get(entry.path) or time.time_ns()
            # Python trusts bytecode, wherever it is kept, while the source's size and second are the same.
            if present and files.is_source(entry.path):
                now = max(now, present.st_mtime_ns + 1_000_000_000)
            # A Windows drive in WSL may refuse both.
            with contextlib.suppress(PermissionError):
                os.utime(waiting, ns=(now, now))
                os.chmod(waiting, entry.mode)
        full = self._full(entry.path)
        try:
            os.replace(waiting, full)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise OSError(error.errno, error.strerror, full) from None
            beside = f"{files.parent(full)}/{files.STORE}{PARTIAL}"
            shutil.move(waiting, beside)
            os.replace(beside, full)

    def _set_mode(self, entry: ListedFile) -> None:
        with contextlib.suppress(PermissionError):
            os.chmod(self._full(entry.path), entry.mode)
        self._plan.known[entry.path] = self._plan.known[entry.path]._replace(mode=entry.mode)
        self.written += 1


def _remove_hollow(folder: str) -> None:
    """Remove a tree that holds only folders and bytecode. Anything else makes it fail."""
    for inner, _, names in os.walk(folder, topdown=False):
        if inner.endswith("/__pycache__"):
            for name in names:
                os.unlink(f"{inner}/{name}")
        os.rmdir(inner)
