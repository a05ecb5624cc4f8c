"""A workdir's `.rankdeck` folder: the manifest of what sync wrote, and what waits to be moved in."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..base import places
from ..base.files import write_whole
from ..base.wire import Refusal
from .files import STORE

FORMAT = 1
_STAGE_LIFETIME = 3600


class Known(NamedTuple):
    """A file as sync left it. `written` is False if sync found it already in place."""

    content: str
    mode: int
    stamp: str
    written: bool


class Manifest(NamedTuple):
    """What sync has left in a folder.

    `version` is the last version of the project that came. `whole` says that all of its files were put in place.
    """

    files: dict[str, Known]
    version: str = ""
    whole: bool = False


class Store:
    """The bookkeeping for the files in `workdir`. An input's lies in a `folder` elsewhere."""

    def __init__(self, workdir: str, folder: str = "") -> None:
        self.root = str(places.expand(workdir))
        self.folder = folder or f"{self.root}/{STORE}"
        self.objects = f"{self.folder}/objects"
        self.stages = f"{self.folder}/staged"

    def create(self) -> None:
        os.makedirs(self.root, exist_ok=True)
        for folder in (self.folder, self.objects, self.stages):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        if not os.path.exists(ignore := f"{self.folder}/.gitignore"):
            write_whole(ignore, b"*\n")

    @contextlib.contextmanager
    def lock_file(self, name: str) -> Iterator[int]:
        descriptor = os.open(f"{self.folder}/{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            yield descriptor
        finally:
            # Closing is not enough while a child, forked by another thread, still holds a copy.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Lock the manifest and the workdir, to compare or change them. Never held during a transfer."""
        with self.lock_file("manifest") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def read_manifest(self) -> Manifest:
        """The manifest; empty if it is lost or damaged. Identical files are then adopted, and others left alone."""
        try:
            with open(f"{self.folder}/manifest.json", "rb") as file:
                stored = json.load(file)
            if stored["format"] > FORMAT:
                raise Refusal(f"A newer rankdeck has synced {self.root}.", "Upgrade rankdeck on this machine.")
            files = {path: Known(*fields) for path, fields in stored["files"].items()}
            return Manifest(files, stored["version"], stored["whole"])
        except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            return Manifest({})

    def write_manifest(self, manifest: Manifest) -> None:
        stored = {"format": FORMAT, **manifest._asdict()}
        write_whole(f"{self.folder}/manifest.json", json.dumps(stored, separators=(",", ":")).encode())

    def object(self, content: str, copy: int = 0) -> str:
        """Where a file waits. Equal files each get a copy of their own, so that moving in is only renaming."""
        return f"{self.objects}/{content}.{copy}"

    def stage(self, version: str) -> str:
        return f"{self.stages}/{version}"

    def sweep(self, wanted: Collection[str]) -> None:
        """Delete what earlier syncs left behind, but not while a restart may still come for it."""
        for stage in list(os.scandir(self.stages)):
            if time.time() - stage.stat().st_mtime < _STAGE_LIFETIME:
                return
            os.unlink(stage)
        for name in os.listdir(self.objects):
            if name.partition(".")[0] not in wanted:
                os.unlink(f"{self.objects}/{name}")


def create_workdir(workdir: str) -> None:
    os.makedirs(places.expand(workdir), exist_ok=True)
