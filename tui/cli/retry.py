"""`rankdeck retry`."""

from typing import TYPE_CHECKING, Annotated

import typer

from . import common, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck retry finetune --first"


def retry(
    run: common.RunsArgument = None,
    first: Annotated[bool, typer.Option("--first", help="Go ahead of the runs that wait.")] = False,
    force: common.ForceOption = False,
    config: common.ConfigOption = None,
) -> None:
    """Run the same command again as a new run, and print the new id. Of a sweep, those that did not succeed."""
    common.require_writable()

    async def work(cluster: "Cluster", found: list["Run"]) -> None:
        from ...runner.jobs import again
        from .tunnel_offer import offering_tunnel

        chosen = again.unsuccessful(found, lost_too=True) if len(found) > 1 else found
        ids = await offering_tunnel(cluster, lambda: again.retry(cluster, chosen, output.report, first, force))
        output.data("\n".join(ids))

    common.with_runs(common.load(config), run, work)
