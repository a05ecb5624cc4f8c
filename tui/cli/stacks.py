"""`rankdeck stacks`."""

from typing import TYPE_CHECKING

from . import common, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck stacks finetune"


def stacks(run: common.RunArgument = None, config: common.ConfigOption = None) -> None:
    """Print where every rank's script is. Equal stacks are grouped, the odd one first."""

    async def work(cluster: "Cluster", found: "Run") -> None:
        import textwrap

        from ...runner.runs import debugging

        for group in await debugging.stacks(cluster, found):
            output.data(", ".join(f"rank {rank} on {node}" for rank, node in group.ranks))
            output.data(textwrap.indent(group.stack, "  ") + "\n")

    common.with_run(common.load(config), run, work)
