"""The ends of many keepers' logs in one answer, and the lines with figures from further back."""

import os
import re
from pathlib import Path

from ..model.run_folder import RunFolder

_FIGURES_WITHIN = 4 << 20
_MOST_LINES, _LONGEST_LINE = 300, 8000
_VARYING = b"0123456789.,+-e #" + bytes(range(0x80, 0x100))
"""What differs between two lines that say the same of different steps. The high bytes are those of progress bars."""
_FIGURE = re.compile(rb"[:= ]\W{0,20}(?:\d|nan|inf)|\(\d|loss|step|epoch|iter", re.IGNORECASE)


def tails(project: str, folders: list[str], size: int) -> list[tuple[bytes, bool]]:
    """For each folder, the whole lines in its log's last `size` bytes, and whether the log has more before them.

    As much of its events follows the lines.
    """
    found = []
    for folder in (RunFolder.named(project, name) for name in folders):
        lines, more_lines = _tail(folder.log, size)
        events, more_events = _tail(folder.events, size)
        found.append((lines + events, more_lines or more_events))
    return found


def figure_lines(project: str, folders: list[str]) -> list[bytes]:
    """For each folder, the last line of each wording that may hold a figure. A rare one lies far before the end."""
    found = []
    for folder in (RunFolder.named(project, name) for name in folders):
        events = [line for line in _tail(folder.events, _FIGURES_WITHIN)[0].split(b"\n") if b'"metrics"' in line]
        found.append(_last_of_each_wording(_tail(folder.log, _FIGURES_WITHIN)[0].split(b"\n") + events))
    return found


def _last_of_each_wording(lines: list[bytes]) -> bytes:
    last, first_losses = {}, []
    for number, line in enumerate(lines):
        if len(parts := line.split(b" ", 3)) == 4:
            wording = parts[2], parts[3].translate(None, _VARYING)
            # These tell the start-up from the training.
            if wording not in last and b"loss" in parts[3].lower():
                first_losses.append(number)
            last[wording] = number
    kept = {*last.values(), *first_losses}
    numbers = [number for number in kept if _FIGURE.search(lines[number].split(b" ", 3)[3], 0, _LONGEST_LINE)]
    # Where a script prints many different lines, such as samples of text, those with a loss stay in any case.
    numbers.sort(key=lambda number: (b"loss" in lines[number].lower(), number))
    return b"".join(lines[number][:_LONGEST_LINE] + b"\n" for number in sorted(numbers[-_MOST_LINES:]))


def _tail(path: Path, size: int) -> tuple[bytes, bool]:
    try:
        with path.open("rb") as log:
            start = log.seek(max(0, log.seek(0, os.SEEK_END) - size))
            data = log.read(size)
    except OSError:
        return b"", False
    first = data.find(b"\n") + 1 if start else 0
    return data[first : data.rfind(b"\n") + 1], start > 0
