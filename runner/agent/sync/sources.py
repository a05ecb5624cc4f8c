"""Keeps the code and configuration that a plain run began with. rank/start/own_code.py serves them to retries."""

import collections
import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..base import codec
from ..model.orders import KEPT_SOURCES, OUTDATED_SOURCES, written_mark
from ..model.spec import RunSpec
from . import files

_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf", ".gin", ".jinja", ".env")
_LARGEST_CONFIGURATION = 1 << 20
_MOST_CONFIGURATION = 64 << 20
_MOST_ENTRIES = 100_000
_DATA_FOLDER = 500
"""A folder that has so many entries, and no Python file among them, holds data."""


class KeptSources:
    """The copies lie in the keeper's `pipes` folder, which containers see too and which goes when the run ends."""

    def __init__(self, spec: RunSpec, node: str, pipes: Path) -> None:
        self._spec, self._workdir, self._pipes = spec, spec.node(node).workdir, pipes
        self._kept = pipes / KEPT_SOURCES

    def prepare_attempt(self) -> list[str]:
        """Make the copies, the first time. Later, list for the ranks the files that others have changed since."""
        outdated: dict[str, int] = {}
        # On a full disk the run goes on without.
        with contextlib.suppress(OSError):
            if self._kept.is_dir():
                outdated = dict(self._outdated())
                (self._pipes / OUTDATED_SOURCES).write_bytes(codec.dumps(outdated))
            else:
                self._keep()
        return sorted(outdated)

    def shell_scripts_in_use(self, paths: list[str]) -> list[str]:
        """Those of `paths` that are shell scripts of the run. A shell cannot be made to read their copies."""
        scripts = {path.name: path for path in self._kept.rglob("*.sh")}
        text = " ".join(self._spec.command)
        while named := [name for name in scripts if name in text]:
            text += "".join(scripts.pop(name).read_text(errors="replace") for name in named)
        return [path for path in paths if path.endswith(".sh") and os.path.basename(path) not in scripts]

    def close(self) -> None:
        shutil.rmtree(written_mark(self._workdir, self._spec.id, ""), ignore_errors=True)

    def _keep(self) -> None:
        self._kept.mkdir()
        room, unfinished = _MOST_CONFIGURATION, self._pipes / "sources.part"
        for path in self._sources():
            with contextlib.suppress(OSError):
                size = 0 if files.is_source(path) else os.path.getsize(f"{self._workdir}/{path}")
                if size <= min(room, _LARGEST_CONFIGURATION):
                    room -= size
                    shutil.copyfile(f"{self._workdir}/{path}", unfinished)
                    (self._kept / path).parent.mkdir(parents=True, exist_ok=True)
                    unfinished.replace(self._kept / path)

    def _sources(self) -> Iterator[str]:
        """The workdir's code and configuration, the top folders' first. Data, output and environments are left out."""
        folders, seen = collections.deque([""]), 0
        while folders and seen < _MOST_ENTRIES:
            folder = folders.popleft()
            entries = _entries(f"{self._workdir}/{folder}", may_be_data=bool(folder))
            seen += len(entries) or 1
            for entry in entries:
                if files.within(path := folder + entry.name, (*self._spec.shared, *self._spec.inputs)):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders += [] if entry.name.startswith(".") else [f"{path}/"]
                elif path.endswith(_SUFFIXES) and entry.is_file(follow_symlinks=False):
                    yield path

    def _outdated(self) -> Iterator[tuple[str, int]]:
        """Each file that differs from its copy and that the run has not written itself, with its modification time."""
        for copy in filter(Path.is_file, self._kept.rglob("*")):
            path = str(copy.relative_to(self._kept))
            if not path.endswith(_SUFFIXES) or os.path.exists(written_mark(self._workdir, self._spec.id, path)):
                continue
            original = Path(self._workdir, path)
            try:
                status = original.stat()
                if status.st_size != copy.stat().st_size or original.read_bytes() != copy.read_bytes():
                    yield path, status.st_mtime_ns
            except OSError:
                yield path, 0


def _entries(folder: str, may_be_data: bool) -> list[os.DirEntry[str]]:
    """What is in `folder`. Nothing if it holds data, a Python environment or the trainer's output."""
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        entries = list(itertools.islice(listing, _DATA_FOLDER))
        names = {entry.name for entry in entries}
        is_data = may_be_data and len(entries) == _DATA_FOLDER and not any(map(files.is_source, names))
        if not (is_data or files.is_environment(names) or files.OUTPUT_MARKER in names):
            return [*entries, *listing]
    return []
