"""How far each of many runs has got, from the ends of their logs."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..agent.runs import log_tails
from ..nodes.cluster import Cluster
from ..tasks import on_each
from .logs import LogLine, parse_lines
from .merged import ReportedRecord, Run
from .progress import TrainingProgress
from .timing import Profile

_TAIL_SIZES = (8 << 10, 256 << 10)
"""The longer one is read only where tracebacks or an evaluation have filled the shorter."""
_ANSWER_BYTES = 4 << 20


@dataclass(frozen=True)
class LastProgress:
    """None is unknown. So is a loss that is not finite, which JSON cannot hold."""

    step: int | None = None
    steps: int | None = None
    loss: float | None = None
    profile: Profile | None = None


async def last_progress(cluster: Cluster, runs: Sequence[Run]) -> dict[str, LastProgress]:
    """By run id. A node that cannot be asked adds nothing."""
    progress: dict[str, LastProgress] = {}
    for size in _TAIL_SIZES:
        lines, cut = await read_tails(cluster, runs, size, with_events=True)
        progress |= {run.id: _progress_in(lines[run.id]) for run in runs}
        runs = [run for run in runs if run.id in cut and _lacks_something(progress[run.id], lines[run.id])]
    return progress


def _lacks_something(progress: LastProgress, lines: Sequence[LogLine]) -> bool:
    return None in (progress.step, progress.loss) or (not progress.profile and any(line.is_event for line in lines))


async def read_tails(
    cluster: Cluster, runs: Sequence[Run], size: int, with_events: bool = False
) -> tuple[dict[str, list[LogLine]], set[str]]:
    """Each run's lines in the last `size` bytes of its logs, by time; and the ids of the runs that printed more."""
    logs: dict[str, list[ReportedRecord]] = collections.defaultdict(list)
    for seen in (seen for run in runs for seen in run.reports if seen.reachable and seen.record.launched):
        logs[seen.via].append(seen)
    lines: dict[str, list[LogLine]] = {run.id: [] for run in runs}
    cut = set()

    async def ask(node: str) -> None:
        at_once = max(1, _ANSWER_BYTES // size)
        for start in range(0, len(logs[node]), at_once):
            records = [seen.record for seen in logs[node][start : start + at_once]]
            folders = [record.folder for record in records]
            tails = await cluster.agent(node).call(log_tails.tails, cluster.config.name, folders, size, with_events)
            for record, (data, has_more) in zip(records, tails, strict=True):
                lines[record.run] += parse_lines(data, record.node)
                if has_more:
                    cut.add(record.run)

    await on_each(logs, ask)
    return {run: sorted(found, key=lambda line: line.time) for run, found in lines.items()}, cut


def _progress_in(lines: Sequence[LogLine]) -> LastProgress:
    training = TrainingProgress()
    training.read(lines)
    is_finite = training.loss is not None and math.isfinite(training.loss)
    return LastProgress(training.known_step, training.steps, training.loss if is_finite else None, training.profile)
