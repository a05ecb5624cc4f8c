"""`rankdeck resume`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import UsageError
from . import app, common, completion, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck resume finetune -- --max-steps 4"


def resume(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN] [-- ARGS]",
            autocompletion=completion.job_names,
            help="A run or a sweep; else the newest run. ARGS are appended to its command.",
        ),
    ] = None,
    save: Annotated[
        int | None, typer.Option("--save", metavar="N", min=1, help="Begin from this save; `show` lists them.")
    ] = None,
    nodes: common.NodesOption = None,
    first: Annotated[bool, typer.Option("--first", help="Go ahead of the runs that wait.")] = False,
    force: common.ForceOption = False,
    config: common.ConfigOption = None,
) -> None:
    """Go on with a run that has ended, under its id, and print that. Of a sweep, those that did not succeed."""
    name, args = app.name_and_arguments(words)
    common.require_writable()
    loaded, chosen = common.load(config), common.split_nodes(nodes)
    selected = None if chosen is None else loaded.select(chosen)

    async def work(cluster: "Cluster", found: list["Run"]) -> None:
        from ...runner.jobs import again
        from .tunnel_offer import offering_tunnel

        if save and len(found) > 1:
            raise UsageError("--save names a save of one run.", f"Name the run, such as {found[0].id}.")
        ended = again.unsuccessful(found, lost_too=False) if len(found) > 1 else found
        ids = await offering_tunnel(
            cluster, lambda: again.resume(cluster, ended, output.report, selected, args, save, first, force)
        )
        output.data("\n".join(ids))

    common.with_runs(loaded, name, work)
