"""`rankdeck run`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import UsageError
from . import app, common, completion, output

if TYPE_CHECKING:
    from ...runner.config import Job
    from ...runner.nodes.cluster import Cluster

EXAMPLE = "rankdeck run finetune --nodes desktop,laptop -- --epochs 5"


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[JOB] [-- ARGS]",
            autocompletion=completion.job_names,
            help="ARGS are appended to the job's command.",
        ),
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the run's id and leave it training.")] = False,
    nodes: common.NodesOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print each node's command and environment.")] = False,
    force: common.ForceOption = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Set the job's shared paths aside on every node first.")
    ] = False,
    name: Annotated[str | None, typer.Option("--name", metavar="TEXT", help="A name to know the run by.")] = None,
    queue: Annotated[bool, typer.Option("--queue", help="Freeze the code, and start when the GPUs are free.")] = False,
    after: Annotated[
        str | None, typer.Option("--after", metavar="RUN", help="Queue it, to start once that has succeeded.")
    ] = None,
    origin: Annotated[
        str | None, typer.Option("--from", metavar="RUN", help="As --after, and start with that run's output.")
    ] = None,
    first: Annotated[bool, typer.Option("--first", help="Queue it ahead of the runs that wait.")] = False,
    sweep: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="NAME=A,B", help="Queue a run for each combination; may be repeated."),
    ] = None,
    at_once: Annotated[
        int | None, typer.Option("--at-once", metavar="N", min=1, help="Train at most N runs of the sweep at a time.")
    ] = None,
    spread: Annotated[bool, typer.Option("--spread", help="Queue it for any one free GPU of the nodes.")] = False,
    config: common.ConfigOption = None,
    json: Annotated[bool, typer.Option("--json", help="Print the run as JSON, in place of its output or id.")] = False,
) -> None:
    """Launch a job, stream its output and exit as it does. Ctrl-C stops it; a second one kills it."""
    job_name, args = app.name_and_arguments(words)
    loaded = common.load(config)
    job, chosen = loaded.job(job_name), common.split_nodes(nodes)
    if at_once and not sweep:
        raise UsageError("--at-once limits a sweep.", "Add --sweep NAME=A,B, or leave it out.")
    if dry_run and json:
        raise UsageError("--dry-run starts no run that --json could print.", "Leave one of them out.")
    follows = after is not None or origin is not None
    is_queued = bool(queue or first or sweep or spread or follows)
    if fresh and is_queued:
        raise UsageError("A queued run has a folder of its own, so --fresh has nothing to set aside.", "Leave it out.")
    if fresh and not job.shared:
        raise UsageError(f"--fresh sets `shared` paths aside, and {job.name} has none.", "Leave it out.")
    from ...runner.jobs.sweep import combinations

    settings = combinations(sweep or ())
    if dry_run:
        common.connected(loaded, lambda cluster: _describe(cluster, job, chosen, args, settings, spread))
        return
    common.require_writable()
    from .foreground import launch
    from .tunnel_offer import offering_tunnel

    async def start(cluster: "Cluster") -> str:
        if is_queued:
            from ...runner.jobs.enqueue import QueueOptions, enqueue

            options = QueueOptions(name, tuple(sweep or ()), spread, at_once, first, after, origin)
            return await enqueue(cluster, job, output.report, options, chosen, args, force)
        from ...runner.jobs.launch import start

        return await start(cluster, job, output.report, chosen, args, force, name, fresh)

    async def work(cluster: "Cluster") -> int:
        return await offering_tunnel(cluster, lambda: launch(cluster, start(cluster), detach, json))

    raise typer.Exit(common.connected(loaded, work, history=None if follows else 0))


async def _describe(
    cluster: "Cluster",
    job: "Job",
    nodes: Sequence[str] | None,
    args: Sequence[str],
    settings: list[dict[str, str]],
    spread: bool,
) -> None:
    from ...runner.jobs.dry_run import dry_run

    output.data(await dry_run(cluster, job, output.report, nodes, args, settings, spread))
