"""`rankdeck wait`."""

from typing import TYPE_CHECKING

import typer

from . import common

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck wait finetune"


def wait(run: common.RunsArgument = None, config: common.ConfigOption = None) -> None:
    """Wait until a run or a sweep has ended. Exits 0 only if all succeeded. Ctrl-C only leaves."""

    async def work(cluster: "Cluster", found: list["Run"]) -> int:
        from .following import INTERRUPTED, unless_interrupted
        from .outcomes import await_outcomes

        status = await unless_interrupted(await_outcomes(cluster, found))
        return INTERRUPTED if status is None else status

    raise typer.Exit(common.with_runs(common.load(config), run, work))
