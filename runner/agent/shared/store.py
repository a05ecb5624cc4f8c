"""A node's whole copies of its saves, in `.rankdeck/shared/` of the workdir. Every method blocks.

`save.json` describes the newest save, and `earlier/` those kept beside it. `blobs/` has each version of a file once.
"""

import contextlib
import dataclasses
import errno
import hashlib
import os
import shutil
import typing
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ..base import codec
from ..base.files import flush_folder, write_whole
from ..model.record import HeldSave
from ..sync.files import within
from .model import Ending, File, Reason, Save
from .rules import newest_checkpoint

FORMAT = 1
CHUNK = 256 << 10
_REASONS: tuple[Reason, ...] = typing.get_args(Reason)
_MAY_GO = _REASONS[: _REASONS.index("set-back")]
"""The kept saves that a full disk may cost, in that order. The others may be the only good state of a run."""


@dataclass(frozen=True)
class _State:
    """`placed` is what lay in the workdir when it last agreed with a save. Anything else there is a change.

    `kept` has the number of the save that is kept for each `Reason`.
    """

    roots: tuple[str, ...]
    save: Save = field(default_factory=Save)
    placed: dict[str, File] = field(default_factory=dict)
    kept: dict[str, int] = field(default_factory=dict)
    format: int = FORMAT


@dataclass(frozen=True)
class Training:
    """A node's last attempt, until what it wrote has been dealt with. Its script deleted the files `removed`."""

    members: tuple[str, ...] = ()
    ending: Ending = "lost"
    removed: tuple[str, ...] = ()


def overlap(some: Collection[str], others: Collection[str]) -> bool:
    return any(within(path, others) for path in some) or any(within(path, some) for path in others)


def sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def stores_in(workdir: Path) -> list["Store"]:
    """The stores of all lists of shared paths that have been used in `workdir`."""
    manifests = sorted(workdir.glob(".rankdeck/shared/*/save.json"))
    stores = [Store(workdir, roots) for manifest in manifests if (roots := _load(manifest).roots)]
    for store in stores:
        store.refresh()
    return stores


class Store:
    """`launch` names one generation of one run, the same on all of its nodes."""

    def __init__(self, workdir: Path, roots: tuple[str, ...], node: str = "", launch: str = "") -> None:
        self._all = workdir / ".rankdeck/shared"
        self.folder = self._all / hashlib.sha256(ascii(sorted(roots)).encode()).hexdigest()[:16]
        self._blobs, self._manifest = self.folder / "blobs", self.folder / "save.json"
        self._training = self.folder / f"training.{node}"
        self._roots, self._node, self._launch = roots, node, launch
        self._state = _State(roots)
        self._earlier: dict[int, Save] = {}
        self._read: tuple[int, int] | None = None
        self._unflushed: set[str] = set()
        """Blobs that are whole, but may not be on the disk yet. After a power failure nothing knows of them."""

    @property
    def save(self) -> Save:
        return self._state.save

    @property
    def saves(self) -> dict[int, Save]:
        """All saves held here, by number."""
        return self._earlier | {self.save.number: self.save}

    @property
    def placed(self) -> dict[str, File]:
        return self._state.placed

    def held(self) -> tuple[HeldSave, ...]:
        """The saves that a script could resume from, newest first."""
        reasons = {self._state.kept.get(reason): reason for reason in _REASONS} | {self.save.number: None}
        return tuple(
            HeldSave(number, save.step, save.time, sum(file.size for file in save.files.values()), reasons.get(number))
            for number, save in sorted(self.saves.items(), reverse=True)
            if save.checkpoint
        )

    def blob(self, name: str) -> Path:
        return self._blobs / Path(name).name

    def _draft(self, name: str) -> Path:
        return self.blob(name).with_suffix(".draft")

    @contextlib.contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """Add a blob without waiting for the disk, so that it can be sent at once. `flush` does the waiting."""
        try:
            yield self._draft(name)
        except BaseException:
            self._draft(name).unlink(missing_ok=True)
            raise
        self._unflushed.add(name)

    def flush(self, save: Save) -> None:
        for name in self._unflushed & save.blobs:
            try:
                sync_file(self._draft(name))
                self._draft(name).replace(self.blob(name))
            finally:
                self._unflushed.remove(name)

    def read(self, path: str, file: File, start: int = 0) -> Iterator[bytes]:
        with self._open(file.blob(path)) as blob:
            blob.seek(start)
            while chunk := blob.read(CHUNK):
                yield chunk

    def _open(self, name: str) -> BinaryIO:
        # Another thread may be flushing it.
        with contextlib.suppress(FileNotFoundError):
            if name in self._unflushed:
                return self._draft(name).open("rb")
        return self.blob(name).open("rb")

    def arrive(self) -> None:
        """Leave a mark by which members that have this very folder can tell."""
        self._all.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):
            self._all.chmod(0o700)
        (self._all / ".gitignore").write_text("*\n")
        self._mark(self._node).touch()

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            self._mark(self._node).unlink()

    def _mark(self, node: str) -> Path:
        return self._all / f"here.{self._launch}.{node}"

    def first_on_this_disk(self, members: tuple[str, ...]) -> str:
        return next(node for node in members if node == self._node or self._mark(node).exists())

    def open(self) -> None:
        """Make the store, from that of an earlier `shared` list if there is one, and drop what cannot be trusted."""
        for manifest in () if self.folder.exists() else self._all.glob("*/save.json"):
            if not self.folder.exists() and overlap(_load(manifest).roots, self._roots):
                manifest.parent.rename(self.folder)
        self._blobs.mkdir(parents=True, exist_ok=True)
        (self.folder / "earlier").mkdir(exist_ok=True)
        self._read = None
        self.refresh()
        self._earlier = {number: save for number, save in self._earlier.items() if not self.missing(save)}
        if self.missing(self.save):
            # Someone has cleaned the store. Without a save, this node takes the others' and loses nothing.
            self._write(_State(self._roots, kept=self._state.kept))

    def refresh(self) -> None:
        """Read the manifest if it has changed: another member on this disk may be the one that writes it."""
        with contextlib.suppress(FileNotFoundError):
            status = self._manifest.stat()
            if self._read != (status.st_ino, status.st_mtime_ns):
                self._read, state = (status.st_ino, status.st_mtime_ns), _load(self._manifest)
                placed = {path: file for path, file in state.placed.items() if within(path, self._roots)}
                self._state = _State(self._roots, self._within_roots(state.save), placed, state.kept)
                earlier = (_load(self._listing(number)).save for number in state.kept.values())
                self._earlier = {save.number: self._within_roots(save) for save in earlier if save.files}

    def _within_roots(self, save: Save) -> Save:
        return dataclasses.replace(save, files={p: f for p, f in save.files.items() if within(p, self._roots)})

    def _listing(self, number: int) -> Path:
        return self.folder / f"earlier/{number}.json"

    def has(self, path: str, file: File) -> bool:
        name = file.blob(path)
        with contextlib.suppress(FileNotFoundError):
            place = self._draft(name) if name in self._unflushed else self.blob(name)
            return not file.has_contents or place.stat().st_size == file.size
        return False

    def missing(self, save: Save) -> dict[str, File]:
        return {path: file for path, file in save.files.items() if not self.has(path, file)}

    def require_room(self, size: int) -> None:
        """Refuse `size` bytes unless as much again stays free: a copy must not fill the disk under the ranks."""
        lacking = 2 * size - (free := shutil.disk_usage(self.folder).free)
        if lacking <= 0:
            return
        for count in range(1, len(_MAY_GO) + 1):
            if self.freed_by(_MAY_GO[:count]) >= lacking:
                self.let_go(_MAY_GO[:count])
                return
        raise OSError(errno.ENOSPC, f"the disk is full: the save needs {2 * size:,} free bytes, and there are {free:,}")

    def freed_by(self, reasons: Collection[str] = _REASONS) -> int:
        """The bytes that only the saves kept for these `reasons` take."""
        staying = {self.save.number, *(n for reason, n in self._state.kept.items() if reason not in reasons)}
        needed = {blob for number, save in self.saves.items() if number in staying for blob in save.blobs}
        sizes = {file.blob(path): file.size for save in self._earlier.values() for path, file in save.files.items()}
        return sum(size for blob, size in sizes.items() if blob not in needed)

    def let_go(self, reasons: Collection[str] = _REASONS) -> None:
        kept = {reason: number for reason, number in self._state.kept.items() if reason not in reasons}
        self._write(dataclasses.replace(self._state, kept=kept))

    def keep(self, wanted: Mapping[str, int]) -> None:
        """Keep these saves, each in place of the one that was kept for the same reason."""
        kept, saves = dict(self._state.kept), self.saves
        for reason, number in wanted.items():
            old, new = saves.get(kept.get(reason, -1)), saves.get(number)
            # Each attempt that begins anew makes saves too. The one that got furthest is the one to have.
            is_worse = (
                old and new and reason.endswith("resumed") and old.run == new.run and (new.step or 0) <= (old.step or 0)
            )
            if new and not is_worse:
                kept[reason] = number
        self._write(dataclasses.replace(self._state, kept=kept))

    def commit(self, save: Save, placed: dict[str, File]) -> None:
        """Make `save`, whose blobs are all on the disk, the newest, and free those that are no longer kept."""
        held, kept = self.save, self._state.kept
        if held.number != save.number and held.checkpoint:
            write_whole(self._listing(held.number), codec.dumps(_State(self._roots, held)), durable=True)
            self._earlier[held.number], kept = held, kept | {"previous": held.number}
        flush_folder(self._blobs)
        self._write(_State(self._roots, save, placed, kept))
        self.discard({*os.listdir(self._blobs), *self._unflushed})

    def _write(self, state: _State) -> None:
        if state == self._state:
            return
        write_whole(self._manifest, codec.dumps(state), durable=True)
        status = self._manifest.stat()
        self._state, self._read = state, (status.st_ino, status.st_mtime_ns)
        for number in self._earlier.keys() - (set(state.kept.values()) - {state.save.number}):
            self._listing(number).unlink(missing_ok=True)
            self.discard(self._earlier.pop(number).blobs)

    def discard(self, blobs: set[str]) -> None:
        """Remove `blobs`, but for those of the saves."""
        for name in blobs.difference(*(save.blobs for save in self.saves.values())) if blobs else ():
            self._unflushed.discard(name)
            self._draft(name).unlink(missing_ok=True)
            self.blob(name).unlink(missing_ok=True)

    def note_training(self, training: Training | None) -> None:
        if training:
            write_whole(self._training, codec.dumps(training), durable=True)
        else:
            self._training.unlink(missing_ok=True)

    def training(self) -> Training | None:
        try:
            return codec.loads(Training, self._training.read_bytes())
        except FileNotFoundError:
            return None
        except codec.Malformed:
            return Training()


def _load(manifest: Path) -> _State:
    try:
        state = codec.loads(_State, manifest.read_bytes())
    except (FileNotFoundError, codec.Malformed):
        return _State(())
    save = state.save
    # Saves were once stored with no number of their own, and no checkpoint.
    if save.time and not save.number:
        checkpoint = newest_checkpoint(save.files, (), "")
        return dataclasses.replace(
            state, save=dataclasses.replace(save, number=save.version.number, checkpoint=checkpoint)
        )
    return state
