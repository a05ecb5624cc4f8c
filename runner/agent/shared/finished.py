"""Decides when the changes to the shared paths are a whole save. Pure, and linear in the number of files.

A save is what was written before all ranks stepped again, with no file open or cut short. To know that, the leader
notes the changes and then asks the ranks, which answer at their next optimizer step.

Ranks that take no step cannot answer: they are evaluating, have crashed, or have no torch optimizer. Their changes
count as a save once they rest, if they have the shape of the save before.
"""

import collections
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..model.file_names import is_checkpoint, is_draft, may_hold_state, series
from .model import Change, Look, Save, Shape

QUIET = 1.0
"""Seconds without a change before the ranks are asked. A writer in the background may be between two files."""
PAUSE = 3.0
"""Seconds of rest after which the usual shape is enough. Files that never rest are asked about after as long."""
PATIENCE = 30.0
"""Seconds to wait where the shape says nothing."""
_LONGEST_SAVE = 120.0
"""Seconds after which, with no clock, files that neither rest nor end like a save are taken all the same."""
_BETWEEN_NOTES = 10.0
_CLOCK_STOPPED = 600.0
"""Seconds without a step after which no answer is expected any more."""
_STRIKES = 3

Changes = Mapping[str, Change]
Looks = Mapping[str, Look]
"""By member, in the order of their ranks."""


def holds_state(changes: Changes) -> bool:
    return any(c.file and c.file.has_contents and may_hold_state(path) for path, c in changes.items())


def unfinished(changes: Changes) -> str | None:
    """A file that is open or cut short, or that a distributed checkpoint lacks."""
    written = {path: change for path, change in changes.items() if change.file}
    named = {posixpath.join(posixpath.dirname(path), name) for path, c in written.items() for name in c.needs}
    for path, change in written.items():
        if change.open or change.whole is False or is_draft(path) or (path.endswith(".distcp") and path not in named):
            return path
    return min(named - written.keys(), default=None)


def shape_of(changes: Changes) -> Shape:
    """The shape of the newest save among `changes`."""
    step = max(c.step for path, c in changes.items() if c.file and c.file.has_contents and may_hold_state(path))
    files = {path: change.file for path, change in changes.items() if change.file and change.step == step}
    # A folder without a number is made only once.
    counted = (path for path, file in files.items() if not file.folder or _is_numbered(path))
    latest: dict[str, int] = collections.defaultdict(int)
    for file in files.values():
        latest[file.writer] = max(latest[file.writer], file.mtime)
    last = {series(path) for path, file in files.items() if file.has_contents and file.mtime == latest[file.writer]}
    return Shape(dict(collections.Counter(map(series, counted))), tuple(sorted(last)))


def _is_numbered(path: str) -> bool:
    return series(name := posixpath.basename(path)) != name


def has_usual_shape(base: Save, changes: Changes) -> bool:
    """Whether the changes have as many files of each series as the last save, and the same ones were written last."""
    usual = base.shape
    alike = {path: change for path, change in changes.items() if change.file and series(path) in usual.counts}
    if not holds_state(alike) or len({change.step for change in alike.values()}) > 1:
        return False
    shape = shape_of(alike)
    times = {shape.counts.get(name, 0) / count for name, count in usual.counts.items()}
    return len(times) == 1 and times.pop() in range(1, len(alike) + 1) and set(usual.last) <= set(shape.last)


def is_all_new(base: Save, changes: Changes) -> bool:
    """Whether no earlier save has files like these, so that even a part of them could not be mixed with one."""
    known = {series(path) for path, file in base.files.items() if may_hold_state(path) and not file.folder}
    numbered = {series(path) for path, file in base.files.items() if file.folder and _is_numbered(path)}
    written = {series(path) for path, change in changes.items() if change.file}
    return bool(written) and written.isdisjoint({*known, *numbered, *base.shape.counts})


def _same(some: Changes, others: Changes) -> bool:
    return some.keys() == others.keys() and all(change.file == others[path].file for path, change in some.items())


@dataclass(frozen=True)
class Move:
    """`take` the changes as the next save, `ask` the ranks about them, or `wait`. `stuck` is a file that blocks it."""

    do: Literal["take", "ask", "wait"]
    changes: Changes = field(default_factory=dict)
    stuck: str | None = None


class Judge:
    """Follows the changes of one attempt, look by look.

    `moving` are the series that the script keeps rewriting while its checkpoints rest, such as `progress.json`. They
    would hold up every save, so they are treated as logs.
    """

    def __init__(self) -> None:
        self.moving: set[str] = set()
        self.question: Changes | None = None
        """The changes that the ranks have been asked about."""
        self._changes: Changes = {}
        self._strikes: collections.Counter[str] = collections.Counter()
        self._steps = 0
        self._rewritten = False
        self._began = self._changed = self._stepped = self._taken = -float("inf")

    def taken(self, now: float) -> None:
        self.question, self._changes, self._rewritten, self._taken = None, {}, False, now
        self._strikes.clear()

    def decide(self, base: Save, changes: Changes, looks: Looks, now: float) -> Move:
        """`changes` are those of all `looks`, without the loose ones."""
        self._observe(changes, looks, now)
        if any(look.ranks.failed for look in looks.values()):
            return Move("wait")
        if self.question is not None:
            if self._is_confirmed(self.question, changes, looks):
                return Move("take", self.question)
            answered = [look.ranks.answers is not None for look in looks.values() if look.ranks.steps]
            # One node may begin its next save before another has answered.
            if all(answered) or not (_same(self.question, changes) or (any(answered) and now - self._changed < PAUSE)):
                self.question = None
        if not changes:
            return Move("wait")
        rest = now - self._changed
        if blocker := unfinished(changes):
            return Move("wait", stuck=blocker if rest > 2 * PATIENCE else None)
        waited_for = {path for look in looks.values() for path in look.ranks.waiting}
        # A rank that reads a file back takes the save for finished.
        if rest and ("" in waited_for or not waited_for.isdisjoint(changes)):
            return Move("take", changes)
        has_state = holds_state(changes)
        if not has_state and now - self._taken < _BETWEEN_NOTES:
            return Move("wait")
        is_restless = has_state and now - self._began >= PAUSE
        if not self._steps:
            return Move("take", changes) if self._rests_without_clock(base, changes, now) else Move("wait")
        written = {path: change for path, change in changes.items() if change.file}
        has_stopped = bool(written) and now - self._stepped >= _CLOCK_STOPPED
        is_overdue = rest >= PATIENCE and (has_stopped or is_all_new(base, changes))
        if is_overdue or (rest >= PAUSE and has_usual_shape(base, changes)):
            # Deletions wait for the step: a slower node's script may be about to make them too.
            return Move("take", changes if has_stopped else written)
        return Move("ask", changes) if self.question is None and (rest >= QUIET or is_restless) else Move("wait")

    def _rests_without_clock(self, base: Save, changes: Changes, now: float) -> bool:
        if not any(change.file for change in changes.values()):
            return False
        is_midway = holds_state(changes) and not set(base.shape.last) <= set(shape_of(changes).last)
        if now - self._changed >= PATIENCE or now - self._began >= (_LONGEST_SAVE if is_midway else PATIENCE):
            return True
        rests = now - self._changed >= QUIET or (self._rewritten and now - self._began >= PAUSE)
        return rests and (has_usual_shape(base, changes) or is_all_new(base, changes))

    @staticmethod
    def _is_confirmed(question: Changes, changes: Changes, looks: Looks) -> bool:
        ranks = [look.ranks for look in looks.values() if look.ranks.steps]
        if any(each.answers is None for each in ranks):
            return False
        if _same(question, changes):
            # The ranks may have stepped with more files, which they have deleted again.
            return not unfinished(changes) and all(each.saw_same or not each.removed_since for each in ranks)
        # The next save has begun already. It is enough if all saw the files unchanged at one and the same step.
        return all(each.saw_same for each in ranks) and len({n for each in ranks for n in each.answers or ()}) == 1

    def _observe(self, changes: Changes, looks: Looks, now: float) -> None:
        steps = sum(look.ranks.steps for look in looks.values())
        before, stepped = self._changes, steps > self._steps
        self._changes, self._steps = changes, steps
        if stepped:
            self._stepped = now
        if not any(change.file for change in before.values()) or (holds_state(changes) and not holds_state(before)):
            self._began = now
        if _same(before, changes):
            return
        self._changed = now
        differing = {path for path, c in changes.items() if path not in before or before[path].file != c.file}
        self._rewritten |= any(
            not was.open and (path in differing or path not in changes) for path, was in before.items()
        )
        resting = {path: change for path, change in changes.items() if path not in differing}
        if any(map(is_checkpoint, differing)):
            self._strikes.clear()
        elif holds_state(resting) and (stepped or not steps):
            # State may be the next part of the save: if no step came between, it is open, or more of its kind rest.
            parts = {series(path) for path in resting}
            self._strikes.update(
                {
                    series(path)
                    for path in differing
                    if not may_hold_state(path) or (stepped and not changes[path].open and series(path) not in parts)
                }
            )
            self.moving |= {name for name, count in self._strikes.items() if count >= _STRIKES}
