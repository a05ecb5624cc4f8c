"""The list of runs, with each sweep folded into one row."""

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...runner.runs.comparison import Ranking, ranked
from ...runner.runs.last_progress import LastProgress
from ...runner.runs.merged import AttemptView, Run
from ...runner.runs.metrics import LOSS
from ...runner.text import duration, plural
from .comparison import result, shortened
from .findings import sentence
from .line import UNKNOWN, Line, Span, clip, table
from .run import badge, state_word

_WHOLE_IDS_FROM = 130
_LIVELIEST_FIRST = (
    "running",
    "starting",
    "stopping",
    "queued",
    "unknown",
    "failed",
    "diverged",
    "stopped",
    "succeeded",
)
_Cells = list[str | Span]


class RowKey(NamedTuple):
    """A run's or a sweep's id, and the attempt if the row is one."""

    id: str
    attempt: int | None = None


@dataclass(frozen=True)
class HistoryTable:
    """`last` is by run, and `figure` the one that the user chose. The sweeps in `unfolded` have a row for each run."""

    last: Mapping[str, LastProgress]
    figure: str | None
    marked: Collection[str]
    unfolded: Collection[str]
    now: float
    width: int

    def rows(self, runs: Sequence[Run]) -> tuple[list[RowKey], list[Line]]:
        """The key of each row; and the heading's line, followed by the rows'."""
        groups: dict[str, list[Run]] = collections.defaultdict(list)
        for run in runs:
            groups[run.label.sweep or run.id].append(run)
        rows: dict[RowKey, _Cells] = {}
        for name, members in groups.items():
            ranking = ranked(members, self.last, self.figure)
            if not members[0].label.sweep:
                rows |= self._run_rows(members[0], ranking, members[0].arguments, "")
                continue
            rows[RowKey(name)] = self._sweep_row(name, members, ranking)
            if name in self.unfolded:
                settings = self._settings(ranking)
                for run in reversed(members):
                    rows |= self._run_rows(run, ranking, settings[run.id] or run.arguments, "  ")
        heading = [
            "  NAME",
            "STATE",
            "SETTINGS",
            self._cut(self.figure or LOSS, 5).upper(),
            "STARTED",
            "TOOK",
            "RUN",
            "WHY",
        ]
        shown = [column for column, title in enumerate(heading) if self.width >= 100 or title != "STARTED"]
        cells = ([row[column] for column in shown] for row in rows.values())
        return list(rows), table([heading[column] for column in shown], cells, right=range(3, len(shown) - 2))

    def _cut(self, text: str, share: int) -> str:
        return "".join(piece for piece, _ in clip([(text, "")], self.width // share))

    def _name(self, runs: Sequence[Run], prefix: str) -> Span:
        is_marked = all(run.id in self.marked for run in runs)
        name = self._cut(prefix + (runs[0].label.name or runs[0].job), 5)
        return (f"* {name}", "accent") if is_marked else (f"  {name}", "")

    def _id(self, name: str) -> str:
        # Commands take the end of an id, too.
        return name if self.width >= _WHOLE_IDS_FROM else name.rpartition("-")[2]

    def _result(self, run: Run, ranking: Ranking) -> str:
        """Under the heading LOSS, a validation loss says that it is one."""
        text = result(ranking.progress[run.id], ranking.by)
        is_plain = self.figure or ranking.by == LOSS or ranking.values[run.id] is None
        return text if is_plain else f"{'test' if 'test' in ranking.by else 'val'} {text}"

    def _settings(self, ranking: Ranking) -> dict[str, str]:
        """Each run's settings in a sweep; only their values where they would be cut off."""
        whole = {run: " ".join(map("=".join, own.items())) for run, own in ranking.differing.items()}
        if max(map(len, whole.values())) <= self.width // 4:
            return whole
        return {run: ", ".join(own.values()) for run, own in shortened(ranking.differing).items()}

    def _times(self, runs: Sequence[Run]) -> _Cells:
        began = [run.started if run.settings.queued else run.created for run in runs]
        if not (first := min(filter(None, began), default=None)):
            return [UNKNOWN, UNKNOWN]
        last = max(run.ended or 0 for run in runs) if all(run.over for run in runs) else self.now
        return [f"{duration(self.now - first)} ago", duration(last - first) if last else UNKNOWN]

    def _sweep_row(self, name: str, members: Sequence[Run], ranking: Ranking) -> _Cells:
        diverged = {run.id for run in members if state_word(run, ranking.progress[run.id]) == "diverged"}
        counts = collections.Counter("diverged" if run.id in diverged else run.state for run in members)
        states = sorted(counts, key=_LIVELIEST_FIRST.index)
        paused = next((run.waiting.reason for run in members if run.waiting and run.waiting.needs_operator), None)
        return [
            self._name(members, "▼ " if name in self.unfolded else "▸ "),
            badge(states[0]),
            self._cut(f"{plural(len(members), 'run')}: {', '.join(members[0].label.settings)}", 4),
            self._result(ranking.runs[0], ranking),
            *self._times(members),
            self._id(name),
            (paused, "warning") if paused else (", ".join(f"{counts[state]} {state}" for state in states), "muted"),
        ]

    def _run_rows(self, run: Run, ranking: Ranking, settings: str, indent: str) -> dict[RowKey, _Cells]:
        state = state_word(run, ranking.progress[run.id])
        why: Span = (sentence(run.findings[0]) if run.findings and state != "succeeded" and run.over else "", "")
        if run.waiting:
            why = run.waiting.reason, "warning" if run.waiting.needs_operator else "muted"
        first: _Cells = [self._name([run], indent), badge(state), self._cut(settings, 4), self._result(run, ranking)]
        rows = {RowKey(run.id): [*first, *self._times([run]), self._id(run.id), why]}
        for attempt in reversed(run.attempts if len(run.attempts) > 1 else ()):
            rows[RowKey(run.id, attempt.number)] = self._attempt_row(run, attempt, indent)
        return rows

    def _attempt_row(self, run: Run, attempt: AttemptView, indent: str) -> _Cells:
        ended = attempt.ended or (self.now if attempt.number == run.attempt and not run.over else None)
        return [
            (f"   {indent}attempt {attempt.number}", "muted"),
            badge(attempt.outcome or (run.state if attempt.number == run.attempt else "unknown")),
            "",
            "",
            (f"{duration(self.now - attempt.started)} ago", "muted"),
            (duration(ended - attempt.started) if ended else UNKNOWN, "muted"),
            "",
            sentence(attempt.findings[0]) if attempt.findings else (f"on {', '.join(attempt.members)}", "muted"),
        ]
