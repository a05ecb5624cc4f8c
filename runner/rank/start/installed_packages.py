"""What a waiting Python knows about the installed packages: which it may import, and whether any has changed."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import re
import sys
from importlib import metadata

from .leading_imports import PACKAGES

_HELPERS = (
    *("scikit-learn", "tensorboard", "protobuf", "nvidia-ml-py", "kernels", "aiohttp", "rich", "dill"),
    *("optree", "opt-einsum", "gmpy2", "sentencepiece", "brotli", "zstandard", "mkl-service"),
)
"""Distributions that `PACKAGES` import wherever they are installed, without requiring them."""


class InstalledPackages:
    """Make it before the imports, and call `stamp` after them.

    `notes` are findings that took time. They are stored in `folder`, and hold while `setup` and the packages stay.
    """

    def __init__(self, folder: str, setup: str) -> None:
        self.folders = [entry for entry in sys.path if entry.endswith("-packages") and os.path.isdir(entry)]
        self._listing = self._list()
        self._stamps: dict[str, int] = {}
        digest = hashlib.sha256(json.dumps([setup, self._listing]).encode()).hexdigest()
        self._notes_path = os.path.join(folder, f"warm-{digest[:16]}.json")
        self.notes: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError), open(self._notes_path) as file:
            self.notes = dict(json.load(file))

    def note(self, subject: str, finding: str) -> None:
        self.notes[subject] = finding
        with contextlib.suppress(OSError), open(self._notes_path, "w") as file:
            json.dump(self.notes, file)

    def trusted(self) -> set[str]:
        """The top-level files and folders that belong to `PACKAGES`, to their helpers, or to what those require."""
        if "trusted" not in self.notes:
            self.note("trusted", " ".join(_with_requirements([*PACKAGES, *_HELPERS])))
        return set(self.notes["trusted"].split())

    def stamp(self) -> None:
        """Remember when each file that the imports have read was last written."""
        paths = list(module_files().values())
        if settings := getattr(sys.modules.get("fsspec.config"), "conf_dir", None):
            paths += [settings, *glob.glob(f"{glob.escape(settings)}/*")]
        self._stamps = {path: _changed_at(path) for path in paths}

    def have_changed(self) -> bool:
        """Whether a package was installed or removed, or an imported file was written."""
        return self._listing != self._list() or any(_changed_at(path) != time for path, time in self._stamps.items())

    def _list(self) -> list[list[str]]:
        return [sorted(set(os.listdir(folder)) - {"__pycache__"}) for folder in filter(os.path.isdir, self.folders)]


def module_files() -> dict[str, str]:
    """The file of each imported module that has one, by the module's name."""
    modules = {name: module for name, module in list(sys.modules.items()) if issubclass(type(module), type(sys))}
    # Past a lazy module's own `__getattr__`, which may import.
    paths = {name: object.__getattribute__(module, "__dict__").get("__file__") for name, module in modules.items()}
    return {name: path for name, path in paths.items() if isinstance(path, str) and os.path.isabs(path)}


def _with_requirements(distributions: list[str]) -> set[str]:
    """The top-level names that `distributions` and all that they require have installed."""
    seen, names = set[str](), set[str]()
    while distributions:
        if (name := distributions.pop().replace("-", "_")) in seen:
            continue
        seen.add(name)
        with contextlib.suppress(metadata.PackageNotFoundError):
            found = metadata.distribution(name)
            files = found.read_text("RECORD") or found.read_text("top_level.txt") or ""
            names.update(re.findall(r"(?m)^\w+", files))
            required = [line for line in found.requires or () if "extra" not in line.partition(";")[2]]
            distributions += re.findall(r"(?m)^[\w.-]+", "\n".join(required))
    return seen | names


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0
