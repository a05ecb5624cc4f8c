"""The ends of many keepers' logs in one answer."""

import os
from pathlib import Path

from ..model.run_folder import RunFolder


def tails(project: str, folders: list[str], size: int, with_events: bool) -> list[tuple[bytes, bool]]:
    """For each folder, the whole lines in its log's last `size` bytes, and whether the log has more before them.

    `with_events` adds as much of its events.
    """
    found = []
    for folder in (RunFolder.named(project, name) for name in folders):
        lines, more_lines = _tail(folder.log, size)
        events, more_events = _tail(folder.events, size) if with_events else (b"", False)
        found.append((lines + events, more_lines or more_events))
    return found


def _tail(path: Path, size: int) -> tuple[bytes, bool]:
    try:
        with path.open("rb") as log:
            start = log.seek(max(0, log.seek(0, os.SEEK_END) - size))
            data = log.read(size)
    except OSError:
        return b"", False
    first = data.find(b"\n") + 1 if start else 0
    return data[first : data.rfind(b"\n") + 1], start > 0
