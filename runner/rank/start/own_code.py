"""Keeps a rank on its own run's Python files, whatever has been synced to the workdir since.

A plain run's keeper copies them at the first attempt, and a retry loads those that have changed from the copy.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

from ..events import pipe_path


def install(script: str) -> str:
    """Set up the imports, and return the file to read for `script`. Call it in the run's working folder."""
    folder, kept = os.getcwd(), pipe_path("sources")
    workdir, queued, _ = folder.rpartition("/.rankdeck/runs/")
    if queued:
        # An editable install of the project points into the workdir.
        moved = [(_moved(entry, workdir, folder), entry) for entry in sys.path]
        sys.path[:] = [own if own and os.path.isdir(own) else entry for own, entry in moved]
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0" or not os.path.isdir(kept):
        return script
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _KeptSources(folder, kept))
    copy = _moved(script, folder, kept)
    return copy if copy and os.path.isfile(copy) and _differ(copy, script) else script


def _moved(path: str, old: str, new: str) -> str | None:
    """Where `path` would be if the folder `old` were `new`. None if it lies outside."""
    real = os.path.realpath(path)
    return new + real[len(old) :] if f"{real}/".startswith(f"{old}/") else None


def _differ(copy: str, original: str) -> bool:
    try:
        with open(copy, "rb") as first, open(original, "rb") as second:
            return first.read() != second.read()
    except OSError:
        return True


class _KeptSources:
    """Finds a module's kept copy, if the workdir's is changed or gone. Its `__file__` stays the workdir's."""

    def __init__(self, workdir: str, kept: str) -> None:
        self._workdir, self._kept = workdir, kept

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        entries = [entry for entry in (sys.path if path is None else path) if isinstance(entry, str)]
        search = [each for entry in entries for each in (_moved(entry, self._workdir, self._kept), entry) if each]
        spec = PathFinder.find_spec(name, search) if len(search) > len(entries) else None
        if not spec or not spec.origin or not spec.origin.startswith(f"{self._kept}/"):
            return None
        original = self._workdir + spec.origin[len(self._kept) :]
        if not _differ(spec.origin, original):
            return None
        spec.origin = original
        if spec.submodule_search_locations:
            spec.submodule_search_locations = [os.path.dirname(original)]
        return spec
