"""What one node's ranks tell their keeper about their steps and their files. The other end is `rank/hooks/saves.py`."""

import bisect
import collections
import contextlib
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base import codec
from ..base.clock import uptime
from ..base.files import write_whole
from .model import Ending, Ranks

EVENTS = ("steps", "answer", "read", "removing", "waiting")
_CLAIM_LASTS = 60.0
"""Seconds for which a path that the script set out to delete counts as deleted by it. A large folder takes a while."""
_MOST_READ, _MOST_DATES = 200, 20_000
_CLOCK_OF_FILES = 5
"""CLOCK_REALTIME_COARSE, from which Linux dates files."""


@dataclass(frozen=True)
class _Event:
    event: str
    count: int = 0
    dates: tuple[float, ...] = ()
    restored: bool = False
    token: str = ""
    digest: str = ""
    path: str = ""


@dataclass(frozen=True)
class Doings:
    """The script's steps and deletions so far, for the thread that looks at the disk. In `removed`, "" is anything."""

    steps: int = 0
    dates: tuple[float, ...] = ()
    removed: frozenset[str] = frozenset()

    def step_at(self, date: float) -> int:
        """The number of steps that had been taken at `date`, on the clock of this node's files."""
        return self.steps - len(self.dates) + bisect.bisect_right(self.dates, date)


class Script:
    """Collects the events of one node's ranks during one attempt.

    `is_own` says whether this node wrote a shared path. `drain` reads the events that still lie in the pipes.
    `losses` gives the number of finite losses that the ranks have printed, and whether the latest was NaN.
    """

    def __init__(
        self,
        pipes: Path,
        is_own: Callable[[str], bool],
        drain: Callable[[], object] = lambda: None,
        losses: Callable[[], tuple[int, bool]] = lambda: (0, False),
    ) -> None:
        self.first_step = 0
        self._pipes, self._drain, self._is_own, self._losses = pipes, drain, is_own, losses
        self._steps: dict[int, int] = {}
        self._exits: dict[int, int] = {}
        self._dates: collections.deque[float] = collections.deque(maxlen=_MOST_DATES)
        self._restored = False
        self._read: set[str] = set()
        self._removed: dict[str, float] = {}
        self._last_removal = -1
        self._told_to_end = 0.0
        self._token = self._digest = ""
        self._answers: dict[int, _Event] = {}
        self._waits: dict[str, str] = {}
        """The path that each waiting rank wants, by the name of the file whose removal lets it go on."""
        self._seen_waits: set[str] = set()
        self._told_waits: set[str] = set()

    def hear(self, rank: int, message: dict[str, Any]) -> None:
        event: _Event = codec.decode(_Event, message)
        if event.event == "steps":
            self._steps[rank] = event.count
            self._restored |= event.restored
            if rank == next(iter(self._steps)):
                self._dates += event.dates
        elif event.event == "answer" and event.token == self._token:
            self._answers.setdefault(rank, event)
        elif event.event == "read" and len(self._read) < _MOST_READ:
            self._read.add(event.path)
        elif event.event == "removing":
            self._removed[event.path], self._last_removal = uptime(), max(self._last_removal, event.count)
        elif event.event == "waiting":
            self._waits[name := f"waiting.{Path(event.token).name}"] = event.path
            if event.path and self._is_own(event.path):
                self._release([name])

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits)

    def exited(self, rank: int, code: int) -> None:
        self._exits[rank] = code

    def interrupted(self) -> None:
        """The attempt is over, so any rank that still runs will get SIGTERM."""
        if not self._exits or self._steps.keys() - self._exits.keys():
            self._told_to_end = self._told_to_end or time.clock_gettime(_CLOCK_OF_FILES)

    def doings(self) -> Doings:
        self._drain()
        doings = Doings(next(iter(self._steps.values()), 0), tuple(self._dates), frozenset(self._removed))
        self._removed = {path: since for path, since in self._removed.items() if uptime() - since < _CLAIM_LASTS}
        return doings

    def ranks(self) -> Ranks:
        due = {rank for rank in self._steps if self._exits.get(rank) != 0}
        # A wait is told one look late, so that the other members' looks surely come after it began.
        self._told_waits, self._seen_waits = self._seen_waits & self._waits.keys(), set(self._waits)
        finite_losses, loss_is_nan = self._losses()
        return Ranks(
            steps=min(self._steps.values(), default=0),
            answers=tuple(each.count for each in self._answers.values()) if due <= self._answers.keys() else None,
            saw_same=any(answer.digest == self._digest for answer in self._answers.values()),
            removed_since=any(answer.count <= self._last_removal for answer in self._answers.values()),
            failed=any(self._exits.values()),
            read=tuple(self._read),
            restored=self._restored,
            waiting=tuple(self._waits[name] for name in self._told_waits),
            finite_losses=finite_losses,
            loss_is_nan=loss_is_nan,
        )

    def ask(self, digest: str, left_out: Collection[str], moving: Collection[str]) -> None:
        """Have each rank say at its next step whether the shared paths still have this `digest`."""
        self._token, self._digest, self._answers = secrets.token_hex(8), digest, {}
        write_whole(self._pipes / "question", codec.dumps([self._token, [*left_out], [*moving]]))

    def stop_asking(self) -> None:
        (self._pipes / "question").unlink(missing_ok=True)

    def release(self) -> None:
        """Let the ranks go on whose waits the leader has been told of."""
        self._release(self._told_waits)

    def _release(self, names: Collection[str]) -> None:
        for name in names:
            self._waits.pop(name, None)
            with contextlib.suppress(OSError):
                (self._pipes / name).unlink()

    def ending(self, ranks: int, last_write: int, date: float) -> Ending:
        """How the node's `ranks` ended. The newest file that is in no save is of the step `last_write` and `date`."""
        codes = list(self._exits.values())
        # A handler of SIGTERM may exit with 0 between two files of a save. One that saves writes after the signal.
        if codes == [0] * ranks and not 0 < date < self._told_to_end:
            return "finished"
        if self._steps and max(last_write, self._last_removal) < min(self._steps.values()):
            return "stepped"
        return "raised" if any(code > 0 for code in codes) or codes == [0] * ranks else "killed"
