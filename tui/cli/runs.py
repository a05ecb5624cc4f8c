"""`rankdeck runs`."""

import time
from typing import TYPE_CHECKING

import typer

from ...runner.text import duration
from . import common, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.last_progress import LastProgress
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck runs --json"


def runs(config: common.ConfigOption = None, json: common.JsonOption = False) -> None:
    """List the project's runs, newest first. Exits 1 if a node could not be asked."""
    found, progress, down = common.connected(common.load(config), lambda cluster: _collect(cluster, json), history=None)
    if json:
        output.as_json({"runs": [_as_json(run, progress[run.id]) for run in found]})
    elif found:
        output.table(("RUN", "JOB", "STATE", "ATTEMPT", "STARTED", "TOOK", "NODES", "FINDING"), map(_row, found))
    else:
        output.note("There are no runs yet. Start one with `rankdeck run`.")
    if down:
        output.note(f"Could not ask {', '.join(down)}; `rankdeck status` says why.")
        raise typer.Exit(1)


async def _collect(cluster: "Cluster", with_progress: bool) -> tuple[list["Run"], dict[str, "LastProgress"], list[str]]:
    from ...runner.runs.last_progress import last_progress
    from ...runner.runs.merged import gather_runs

    found = await gather_runs(cluster)
    progress = await last_progress(cluster, found) if with_progress else {}
    return found, progress, [node.name for node in cluster.nodes.values() if not node.online]


def _as_json(run: "Run", progress: "LastProgress") -> dict[str, object]:
    return {
        "id": run.id,
        "job": run.job,
        "state": run.state,
        "attempt": run.attempt,
        "nodes": run.members,
        "unseen": run.unseen,
        "started": run.created,
        "ended": run.ended,
        "transport": run.transport,
        "progress": progress,
        "save": run.save,
        "findings": run.findings,
    }


def _row(run: "Run") -> tuple[str, ...]:
    until = run.ended or (time.time() if run.live else None)
    first = run.findings[0] if run.findings else None
    return (
        *(run.id, run.job, "saving" if run.saving else run.state, str(run.attempt)),
        time.strftime("%b %d %H:%M", time.localtime(run.created)),
        duration(until - run.created) if until else output.UNKNOWN,
        ",".join(run.members) if len(run.members) <= 4 else f"{len(run.members)} nodes",
        f"{first.id}{f' on {first.node}' if first.node else ''}: {first.summary}"[:90] if first else "",
    )
