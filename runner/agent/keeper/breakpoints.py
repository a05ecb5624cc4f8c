"""Which of one rank's threads and child processes wait in `breakpoint()`. The other end is `rank/hooks/debugger.py`."""

import contextlib
from pathlib import Path

import psutil

from ..base import processes


class Breakpoints:
    def __init__(self, pipes: Path, local_rank: int) -> None:
        self._waiting: dict[int, tuple[psutil.Process, str]] = {}
        self._ending = pipes / f"{local_rank}.ending"
        self._ending.unlink(missing_ok=True)

    def hear(self, thread: int, process: psutil.Process | None, place: str) -> None:
        """`thread` waits at `place`, or with no `process` has gone on."""
        if process:
            self._waiting[thread] = process, place
        else:
            self._waiting.pop(thread, None)

    def place(self) -> str:
        """Where the first of them waits. Empty if none does."""
        return next((place for process, place in self._waiting.values() if processes.is_alive(process)), "")

    def release(self) -> None:
        """Have them all go on, and stop at no later breakpoint."""
        with contextlib.suppress(OSError):
            self._ending.touch()
