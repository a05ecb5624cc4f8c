"""A node's whole copy of its newest save, in `.rankdeck/shared/` of the workdir. Every method blocks."""

import contextlib
import dataclasses
import errno
import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ..base import codec
from ..base.places import boot_identity
from .model import File, Save

FORMAT = 1
CHUNK = 256 << 10


@dataclass(frozen=True)
class _State:
    """`placed` is what lay in the workdir when it last agreed with a save. Anything else there is a change."""

    roots: tuple[str, ...]
    save: Save = field(default_factory=Save)
    placed: dict[str, File] = field(default_factory=dict)
    format: int = FORMAT


def is_under(path: str, roots: Collection[str]) -> bool:
    return any(path == root or path.startswith(f"{root}/") for root in roots)


def overlap(some: Collection[str], others: Collection[str]) -> bool:
    return any(is_under(path, others) for path in some) or any(is_under(path, some) for path in others)


@contextlib.contextmanager
def whole_file(path: Path, draft: Path) -> Iterator[BinaryIO]:
    """Write `draft`, and name it `path` only once it is complete and on the disk."""
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the names in a folder outlast a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    # Some file systems cannot, and then nothing more can be done.
    with contextlib.suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


class Store:
    """`launch` names one generation of one run, the same on all of its nodes."""

    def __init__(self, workdir: Path, roots: tuple[str, ...], node: str, launch: str) -> None:
        self._all = workdir / ".rankdeck/shared"
        self._folder = self._all / hashlib.sha256(ascii(sorted(roots)).encode()).hexdigest()[:16]
        self._blobs, self._manifest = self._folder / "blobs", self._folder / "save.json"
        self._training = self._folder / f"training.{node}"
        self._roots, self._node, self._launch = roots, node, launch
        self._state = _State(roots)
        self._read: tuple[int, int] | None = None
        self._unflushed: set[str] = set()
        """Blobs that are whole, but may not be on the disk yet. After a power failure nothing knows of them."""

    @property
    def save(self) -> Save:
        return self._state.save

    @property
    def placed(self) -> dict[str, File]:
        return self._state.placed

    def blob(self, name: str) -> Path:
        return self._blobs / Path(name).name

    def _draft(self, name: str) -> Path:
        return self.blob(name).with_suffix(".draft")

    @contextlib.contextmanager
    def write(self, name: str) -> Iterator[BinaryIO]:
        """Add a blob without waiting for the disk, so that it can be sent at once. `flush` does the waiting."""
        try:
            with self._draft(name).open("wb") as file:
                yield file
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
        for manifest in () if self._folder.exists() else self._all.glob("*/save.json"):
            if not self._folder.exists() and overlap(_load(manifest).roots, self._roots):
                manifest.parent.rename(self._folder)
        self._blobs.mkdir(parents=True, exist_ok=True)
        self._read = None
        self.refresh()
        for path, file in self.save.files.items():
            if not self.has(path, file):
                # Someone has cleaned the store. Without a save, this node takes the others' and loses nothing.
                self._state = _State(self._roots)
                self._manifest.unlink()
                break

    def refresh(self) -> None:
        """Read the manifest if it has changed: another member on this disk may be the one that writes it."""
        with contextlib.suppress(FileNotFoundError):
            status = self._manifest.stat()
            if self._read != (status.st_ino, status.st_mtime_ns):
                self._read, state = (status.st_ino, status.st_mtime_ns), _load(self._manifest)
                files, placed = (
                    {path: file for path, file in listed.items() if is_under(path, self._roots)}
                    for listed in (state.save.files, state.placed)
                )
                self._state = _State(self._roots, dataclasses.replace(state.save, files=files), placed)

    def has(self, path: str, file: File) -> bool:
        name = file.blob(path)
        with contextlib.suppress(FileNotFoundError):
            place = self._draft(name) if name in self._unflushed else self.blob(name)
            return bool(file.link) or place.stat().st_size == file.size
        return False

    def missing(self, save: Save) -> dict[str, File]:
        return {path: file for path, file in save.files.items() if not self.has(path, file)}

    def require_room(self, size: int) -> None:
        """Refuse `size` bytes unless as much again stays free: a copy must not fill the disk under the ranks."""
        if 2 * size > (free := shutil.disk_usage(self._folder).free):
            raise OSError(
                errno.ENOSPC, f"the disk is full: the save needs {2 * size:,} free bytes, and there are {free:,}"
            )

    def commit(self, save: Save, placed: dict[str, File]) -> None:
        """Make `save`, whose blobs are all on the disk, the one that this node holds, and free the older ones."""
        state = _State(self._roots, save, placed)
        if state != self._state:
            sync_folder(self._blobs)
            with whole_file(self._manifest, self._folder / "save.draft") as file:
                file.write(codec.dumps(state))
            sync_folder(self._folder)
            self._state = state
        self.discard({*os.listdir(self._blobs), *self._unflushed})

    def discard(self, blobs: set[str]) -> None:
        """Remove `blobs`, but for those of the save."""
        for name in blobs - self.save.blobs:
            self._unflushed.discard(name)
            self._draft(name).unlink(missing_ok=True)
            self.blob(name).unlink(missing_ok=True)

    def begin_training(self, members: tuple[str, ...]) -> None:
        """Note that from now on a change may be half of a save."""
        with whole_file(self._training, self._training.with_name(f"{self._training.name}.draft")) as file:
            file.write(codec.dumps((members, boot_identity())))
        sync_folder(self._folder)

    def end_training(self) -> None:
        self._training.unlink(missing_ok=True)

    def interruption(self) -> tuple[tuple[str, ...], bool]:
        """The members of an attempt that did not end well here, and whether this machine has rebooted since."""
        try:
            members, boot = codec.decode(tuple[tuple[str, ...], str], codec.parse(self._training.read_bytes()))
        except (FileNotFoundError, codec.Malformed):
            return (), False
        return members, boot != boot_identity()


def _load(manifest: Path) -> _State:
    try:
        return codec.loads(_State, manifest.read_bytes())
    except codec.Malformed:
        return _State(())
