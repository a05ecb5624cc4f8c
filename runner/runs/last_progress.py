"""How far each of many runs has got, and its last figures, from the ends of their logs."""

import collections
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..agent.runs import log_tails
from ..nodes.cluster import Cluster
from ..tasks import on_each
from .logs import LogLine, parse_lines
from .merged import ReportedRecord, Run
from .metrics import LOSS
from .progress import TrainingProgress
from .timing import Profile

_TAIL_SIZES = (8 << 10, 256 << 10)
"""The longer one is read only where tracebacks or an evaluation have filled the shorter."""
_ANSWER_BYTES = 4 << 20
_FIGURE_LOGS_AT_ONCE = 8


@dataclass(frozen=True)
class LastProgress:
    """None is unknown. So is a number that is not finite, which JSON cannot hold; `diverged` tells of such a loss."""

    step: int | None = None
    steps: int | None = None
    loss: float | None = None
    profile: Profile | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    diverged: bool = False

    def value(self, figure: str) -> float | None:
        return self.loss if figure == LOSS else self.metrics.get(figure)


def has_diverged(run: Run) -> bool:
    """Whether a keeper has seen the run's loss stay NaN or infinite."""
    return any(finding.id == "loss-not-finite" for finding in run.findings)


async def last_progress(cluster: Cluster, runs: Sequence[Run], whole_number: str = "") -> dict[str, LastProgress]:
    """By run id. A node that cannot be asked adds nothing. `whole_number` is as for `TrainingProgress`."""

    def read(lines: Sequence[LogLine]) -> TrainingProgress:
        training = TrainingProgress(whole_number)
        training.read(lines)
        return training

    project, wanted = cluster.config.name, runs
    trainings: dict[str, TrainingProgress] = {}
    longer: set[str] = set()
    for size in _TAIL_SIZES:

        def ask_tails(node: str, folders: list[str], size: int = size) -> Awaitable[list[tuple[bytes, bool]]]:
            return cluster.agent(node).call(log_tails.tails, project, folders, size)

        lines, cut = await _read_logs(wanted, ask_tails, max(1, _ANSWER_BYTES // size))
        trainings |= {run.id: read(lines[run.id]) for run in wanted}
        wanted = [run for run in wanted if run.id in cut and _lacks_something(trainings[run.id], lines[run.id])]
        longer |= cut

    async def ask_figures(node: str, folders: list[str]) -> list[tuple[bytes, bool]]:
        return [(data, False) for data in await cluster.agent(node).call(log_tails.figure_lines, project, folders)]

    lines, _ = await _read_logs([run for run in runs if run.id in longer], ask_figures, _FIGURE_LOGS_AT_ONCE)
    return {run.id: _summary(run, trainings[run.id], read(lines.get(run.id, ())).metrics.last) for run in runs}


def _lacks_something(training: TrainingProgress, lines: Sequence[LogLine]) -> bool:
    has_events = any(line.is_event for line in lines)
    return None in (training.known_step, training.loss) or (has_events and not training.profile)


async def _read_logs(
    runs: Sequence[Run], ask: Callable[[str, list[str]], Awaitable[list[tuple[bytes, bool]]]], at_once: int
) -> tuple[dict[str, list[LogLine]], set[str]]:
    """The lines that `ask` gets from each run's logs, by time; and the ids of the runs whose logs have more."""
    logs: dict[str, list[ReportedRecord]] = collections.defaultdict(list)
    for seen in (seen for run in runs for seen in run.reports if seen.reachable and seen.record.launched):
        logs[seen.via].append(seen)
    lines: dict[str, list[LogLine]] = {run.id: [] for run in runs}
    cut = set()

    async def read_node(node: str) -> None:
        for start in range(0, len(logs[node]), at_once):
            records = [seen.record for seen in logs[node][start : start + at_once]]
            answers = await ask(node, [record.folder for record in records])
            for record, (data, has_more) in zip(records, answers, strict=True):
                lines[record.run] += parse_lines(data, record.node)
                if has_more:
                    cut.add(record.run)

    await on_each(logs, read_node)
    return {run: sorted(found, key=lambda line: line.time) for run, found in lines.items()}, cut


def _summary(run: Run, training: TrainingProgress, from_further_back: Mapping[str, float]) -> LastProgress:
    metrics = sorted({**training.metrics.last, **from_further_back}.items())
    is_finite = training.loss is None or math.isfinite(training.loss)
    return LastProgress(
        step=training.known_step,
        steps=training.steps,
        loss=training.loss if is_finite else None,
        profile=training.profile,
        metrics={name: value for name, value in metrics if math.isfinite(value)},
        diverged=has_diverged(run) or not is_finite,
    )
