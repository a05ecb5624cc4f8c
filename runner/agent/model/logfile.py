"""A keeper's log: one file for all ranks and attempts of its node.

A line is `TIME ATTEMPT RANK MARK` followed at once by the bytes that were printed. RANK is `-` for the
launcher and the keeper. MARK is `|` for a finished line and `~` for one that the rank's next line replaces.

The ranks' events are in a file of the same form beside it. Their MARK is `=`, and a JSON object follows it.
"""

import contextlib
import mmap
import re
import time
from collections.abc import Iterator

from .run_folder import RunFolder

FINISHED, TRANSIENT, EVENT = "|", "~", "="
MAX_LINE = 64 << 10
"""Longer lines are stored, whole, as several."""
# Small, as the operator parses each chunk between two key presses.
_CHUNK = MAX_LINE + 4096


def start_of_tail(project: str, name: str, count: int, rank: int | None, attempt: int | None) -> int:
    """The offset of the log's last `count` finished lines, counting only those of `rank` and `attempt` if given."""
    wanted = re.compile(rf"\S+ {attempt or '[0-9]+'} {'[-0-9]+' if rank is None else rank} [{FINISHED}]".encode())
    with (
        contextlib.suppress(OSError, ValueError),  # An empty file cannot be mapped.
        RunFolder.named(project, name).log.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log,
    ):
        start = log.rfind(b"\n") + 1
        while start and count:
            start = log.rfind(b"\n", 0, start - 1) + 1
            count -= bool(wanted.match(log, start))
        return start
    return 0


def read(project: str, name: str, offset: int, follow: bool, events: bool) -> Iterator[tuple[bytes, bool] | None]:
    """Whole lines of the log or of the `events` from `offset` on, and whether they reach the present end.

    `follow` lasts until the keeper ends.
    """
    folder = RunFolder.named(project, name)
    path, pause = (folder.events, 0.25) if events else (folder.log, 0.05)
    if events and not path.exists():
        return
    reported_end = False
    while True:
        growing = follow and folder.is_alive() and folder.pipes.exists()
        # Opened anew each time: a keeper writes its log again if that is deleted.
        with path.open("rb", buffering=0) as log:
            log.seek(offset)
            chunk = log.read(_CHUNK)
        at_end = len(chunk) < _CHUNK
        # A full chunk without a newline is damage; skip over it.
        lines = chunk[: chunk.rfind(b"\n") + 1] or (b"" if at_end else chunk)
        offset += len(lines)
        yield (lines, at_end) if lines or not reported_end else None
        reported_end = at_end
        if at_end and not growing:
            return
        if at_end:
            time.sleep(pause)
