"""`rankdeck restart`."""

from typing import TYPE_CHECKING

from . import common, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck restart finetune"


def restart(
    run: common.RunArgument = None,
    nodes: common.NodesOption = None,
    force: common.ForceOption = False,
    config: common.ConfigOption = None,
) -> None:
    """Start a run's next attempt with the edited files, and print its id. It trains on until that is ready."""
    common.require_writable()
    loaded, chosen = common.load(config), common.split_nodes(nodes)
    selected = None if chosen is None else loaded.select(chosen)

    async def work(cluster: "Cluster", found: "Run") -> None:
        from ...runner.jobs import again

        output.data(await again.restart(cluster, found, output.report, selected, force))

    common.with_run(loaded, run, work)
