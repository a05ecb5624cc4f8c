"""Prints a line as each of several runs starts and ends. Shared by `wait` and an attached sweep."""

import collections
import time
from collections.abc import Sequence

from ...runner.nodes.cluster import Cluster
from ...runner.runs.last_progress import last_progress
from ...runner.runs.merged import Run, runs
from . import output, run_fields

TIMED_OUT = 124
_REQUEUE_TIME = 20.0
"""Seconds, beyond `node_timeout`, in which the queues take over a lost node's run if they are going to."""


async def await_outcomes(cluster: Cluster, chosen: Sequence[Run], timeout: float | None = None) -> int:
    """Returns 0 once all have succeeded, and 1 once all have ended otherwise. A retry stands for the run it repeats."""
    retried = {run.label.retry_of for run in chosen}
    latest = {run.id: run for run in chosen if run.id not in retried}
    told: set[str] = set()
    out_of_sight_since: dict[str, float] = {}

    def is_settled(run: Run) -> bool:
        if run.state != "unknown" or run.live:
            out_of_sight_since.pop(run.id, None)
            return run.over
        # One whose only record is damaged will never say how it ended. Nor may one that was lost with its node.
        away = time.monotonic() - out_of_sight_since.setdefault(run.id, time.monotonic())
        is_lost = run.label.spread and away > run.settings.node_timeout + _REQUEUE_TIME
        return not run.unseen or (is_lost and any(node.online for node in cluster.nodes.values()))

    def all_settled() -> bool:
        latest.update((run.id, run) for run in runs(cluster) if run.id in latest)
        for line in filter(None, map(_news, latest.values())):
            if line not in told:
                told.add(line)
                output.note(line)
        return not [run for run in latest.values() if not is_settled(run)]

    in_time = await cluster.until(all_settled, timeout)
    states = collections.Counter(run.state for run in latest.values())
    summary = ", ".join(f"{count} {state}" for state, count in states.most_common())
    if not in_time:
        output.note(f"Gave up after {timeout:g} s: {summary}. Nothing was stopped.")
        return TIMED_OUT
    if len(latest) > 1:
        compare = f"rankdeck compare {chosen[0].label.sweep or ''}".strip()
        output.note(f"{summary}. `{compare}` shows the results.")
    return 0 if set(states) == {"succeeded"} else 1


async def print_json(cluster: Cluster, chosen: Sequence[Run]) -> None:
    """Print those runs as they are now, in the form of `runs --json`."""
    known = {run.id: run for run in runs(cluster)}
    latest = [known.get(run.id, run) for run in chosen]
    progress = await last_progress(cluster, latest)
    output.as_json({"runs": [run_fields.as_json(run, progress[run.id]) for run in latest]})


def _news(run: Run) -> str | None:
    name = " ".join(filter(None, [run.job, f"({run.id})", run.arguments]))
    if run.over:
        cause = run.findings[0].summary if run.findings and (run.state == "failed" or run.settings.cancelled) else ""
        return f"{name} {run.state}: {cause}" if cause else f"{name} {run.state}."
    if run.waiting and run.waiting.needs_operator:
        return f"{run.label.sweep or run.id} waits: {run.waiting.reason}. `rankdeck queue --resume` goes on."
    if run.state == "unknown" and run.unseen:
        return f"{name} is out of sight: {', '.join(run.unseen)} cannot be reached."
    return f"{name} trains on {', '.join(run.members)}." if run.state == "running" else None
