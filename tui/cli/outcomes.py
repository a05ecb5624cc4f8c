"""Prints a line as each of several runs starts and ends. Shared by `wait` and an attached sweep."""

import collections
from collections.abc import Sequence

from ...runner.nodes.cluster import Cluster
from ...runner.runs.merged import Run, require_whole_sweep, runs
from . import output


async def await_outcomes(cluster: Cluster, chosen: Sequence[Run]) -> int:
    """Returns 0 once all have succeeded, and 1 once all have ended otherwise. A retry stands for the run it repeats."""
    retried = {run.label.retry_of for run in chosen}
    latest = {run.id: run for run in chosen if run.id not in retried}
    told: set[str] = set()

    def all_over() -> bool:
        latest.update((run.id, run) for run in runs(cluster) if run.id in latest)
        for line in filter(None, map(_news, latest.values())):
            if line not in told:
                told.add(line)
                output.note(line)
        # One whose only record is damaged will never say how it ended.
        return all(run.over or (run.state == "unknown" and not (run.live or run.unseen)) for run in latest.values())

    await cluster.until(all_over)
    states = collections.Counter(run.state for run in latest.values())
    if len(latest) > 1:
        summary = ", ".join(f"{count} {state}" for state, count in states.most_common())
        output.note(f"{summary}. `rankdeck compare {chosen[0].label.sweep}` shows the results.")
    require_whole_sweep(cluster, chosen)
    return 0 if set(states) == {"succeeded"} else 1


def _news(run: Run) -> str | None:
    name = " ".join(filter(None, [run.job, f"({run.id})", run.arguments]))
    if run.over:
        cause = run.findings[0].summary if run.findings and (run.state == "failed" or run.settings.cancelled) else ""
        return f"{name} {run.state}: {cause}" if cause else f"{name} {run.state}."
    if run.waiting and run.waiting.needs_operator:
        return f"{run.label.sweep or run.id} waits: {run.waiting.reason}. `rankdeck queue --resume` goes on."
    return f"{name} trains on {', '.join(run.members)}." if run.state == "running" else None
