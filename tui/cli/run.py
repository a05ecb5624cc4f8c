"""`rankdeck run`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import UsageError
from . import common, completion, output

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
    config: common.ConfigOption = None,
) -> None:
    """Launch a job, stream its output and exit as it does. Ctrl-C stops it; a second one kills it."""
    # The parser drops the `--` that tells a job's name from its arguments.
    args = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    names = (words or [])[: len(words or []) - len(args)]
    if len(names) > 1:
        raise UsageError(f"`{names[1]}` is one word too many.", "Put the script's own arguments after --.")
    loaded = common.load(config)
    job, chosen = loaded.job(names[0] if names else None), common.split_nodes(nodes)
    if dry_run:
        common.connected(loaded, lambda cluster: _describe(cluster, job, chosen, args))
        return
    common.require_writable()
    from .foreground import launch
    from .tunnel_offer import offering_tunnel

    async def start(cluster: "Cluster") -> int:
        return await offering_tunnel(cluster, lambda: launch(cluster, job, chosen, args, force, detach))

    raise typer.Exit(common.connected(loaded, start))


async def _describe(cluster: "Cluster", job: "Job", nodes: Sequence[str] | None, args: Sequence[str]) -> None:
    from ...runner.jobs.dry_run import dry_run

    output.data(await dry_run(cluster, job, output.report, nodes, args))
