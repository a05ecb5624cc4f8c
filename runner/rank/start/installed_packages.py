"""Notices when a waiting Python's packages change, and keeps what was found out about them until then."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys


class InstalledPackages:
    """Make it before the imports, and call `stamp` after them. Its notes are kept in `folder`, for one `setup`."""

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

    def stamp(self) -> None:
        modules = [module for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]
        # Past a lazy module's own `__getattr__`, which may import.
        paths = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
        self._stamps = {path: _changed_at(path) for path in paths if isinstance(path, str)}

    def have_changed(self) -> bool:
        """Whether a package was installed or removed, or an imported file was written."""
        return self._listing != self._list() or any(_changed_at(path) != time for path, time in self._stamps.items())

    def _list(self) -> list[list[str]]:
        return [sorted(set(os.listdir(folder)) - {"__pycache__"}) for folder in filter(os.path.isdir, self.folders)]


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0
