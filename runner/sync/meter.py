"""Reports how far a transfer has come."""

import time

from ..reporting import Progress, Report
from ..text import size

_INTERVAL = 0.1


class Meter:
    """Adds up the bytes of several nodes, and reports them a few times a second."""

    def __init__(self, report: Report, activity: str) -> None:
        self._report, self._activity = report, activity
        self._total = self._done = 0
        self._began = self._reported = 0.0

    def expect(self, count: int) -> None:
        self._total += count
        self._began = self._began or time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if (now := time.monotonic()) - self._reported < _INTERVAL and self._done < self._total:
            return
        self._reported, elapsed = now, now - self._began
        rate = f", {size(self._done / elapsed)}/s" if elapsed > 1 else ""
        text = f"{self._activity}: {size(self._done)} of {size(self._total)}{rate}"
        self._report(Progress(text, min(1.0, self._done / self._total) if self._total else None))
