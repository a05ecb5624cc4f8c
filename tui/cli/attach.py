"""`rankdeck attach`."""

from typing import TYPE_CHECKING

import typer

from . import common, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck attach finetune"


def attach(run: common.RunArgument = None, config: common.ConfigOption = None) -> None:
    """Stream a run's output and exit as it does. Ctrl-C only leaves; the run trains on."""

    async def work(cluster: "Cluster", found: "Run") -> int:
        from .following import follow, unless_interrupted

        status = await unless_interrupted(follow(cluster, found.id))
        if status is None:
            output.note(f"Left {found.job} as it is. `rankdeck stop {found.job}` stops it.")
        return status or 0

    raise typer.Exit(common.with_run(common.load(config), run, work))
