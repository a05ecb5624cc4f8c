"""Tells a project from another that has the same name, and keeps its name when its folder is renamed.

A project's name selects its runs, workdir and environment on the nodes. The nodes also keep its marks: the id in
`.rankdeck/project.json`, and digests that any clone of it can work out.
"""

import contextlib
import hashlib
import json
import os
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from ..agent.base.files import write_whole
from ..agent.sync.files import STORE
from .model import Config

_NOTE = f"{STORE}/project.json"


@dataclass(frozen=True)
class _Note:
    """What the last sync left in the project's folder: where that was, and the project's default name then."""

    id: str
    folder: str
    name: str


def _read_note(root: Path) -> _Note | None:
    try:
        stored = json.loads((root / _NOTE).read_bytes())
        note = _Note(*(str(stored[key]) for key in ("id", "folder", "name")))
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return note if note.name not in ("", ".", "..") and "/" not in note.name else None


def default_name(root: Path) -> str:
    """The folder's name; after a rename, the name that it had. A copy beside the original goes by its own."""
    if note := _read_note(root):
        at_old_place = _read_note(Path(note.folder))
        if os.path.realpath(note.folder) == str(root) or not at_old_place or at_old_place.id != note.id:
            return note.name
    return root.name or "rankdeck"


def folder_mark(root: Path) -> str:
    """The folder's id, or its path until it has one."""
    note = _read_note(root)
    return note.id if note else _digest(os.fsencode(os.uname().nodename), os.fsencode(root))


def marks(config: Config) -> list[str]:
    """The folder's mark, and those of a clone: the same cluster.toml with the same scripts or git history."""
    assert config.path
    settings = _content(config.path)
    scripts = [_content(config.root / job.command[0]) for job in config.jobs.values() if job.command]
    found = [folder_mark(config.root), _digest(settings, *scripts)]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        ask = ["git", "-C", str(config.root), "rev-list", "--max-parents=0", "HEAD"]
        found.append(_digest(settings, subprocess.run(ask, capture_output=True, check=True, timeout=10).stdout))
    return found


def _content(path: Path) -> bytes:
    """A text file's bytes, whichever line ends git gave it; nothing if it is not there."""
    return path.read_bytes().replace(b"\r\n", b"\n") if os.path.isfile(path) and os.access(path, os.R_OK) else b""


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]


def remember(root: Path) -> None:
    """Leave the note in the project's folder, unless that is read-only."""
    old, name = _read_note(root), default_name(root)
    note = _Note(old.id if old and old.name == name else os.urandom(16).hex(), str(root), name)
    if note != old:
        with contextlib.suppress(OSError):
            (root / STORE).mkdir(mode=0o700, exist_ok=True)
            write_whole(str(root / STORE / ".gitignore"), b"*\n")
            write_whole(str(root / _NOTE), json.dumps(asdict(note)).encode())
