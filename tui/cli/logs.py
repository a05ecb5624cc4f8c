"""`rankdeck logs`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import RankdeckError, UsageError
from . import common, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.logs import LogLine
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck logs finetune -f --rank 0"


def logs(
    run: common.RunArgument = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only this node.")] = None,
    rank: Annotated[int | None, typer.Option(metavar="R", min=0, help="Only this rank.")] = None,
    attempt: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only this attempt.")] = None,
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, max=10**9, help="Only the last N lines.")] = None,
    config: common.ConfigOption = None,
) -> None:
    """Print a run's output from all nodes and attempts, merged by time."""

    def wanted(line: "LogLine") -> bool:
        return line.is_from(node, rank, attempt)

    async def work(cluster: "Cluster", found: "Run") -> None:
        from ...runner.config.model import suggestion
        from ...runner.runs.logs import read_log, read_tail
        from ...runner.runs.merged import run_by_id
        from .following import Printer, unless_interrupted

        if not follow or tail is not None:
            await cluster.await_first_contact()
        found = run_by_id(cluster, found.id) or found
        begun = [seen for seen in found.reports if seen.record.launched or seen.record.elsewhere]
        nodes = dict.fromkeys(name for seen in begun or found.reports for name in seen.record.nodes)
        if node is not None and node not in nodes:
            raise UsageError(f"{found.job} ({found.id}) has no node `{node}`.", suggestion(node, nodes))
        if tail is None:
            batches = read_log(cluster, found.id, follow)
        else:
            batches = read_tail(cluster, found, tail, follow, node, rank, attempt)
        await unless_interrupted(Printer(found, wanted).show_all(batches))
        read = {seen.record.node for seen in (run_by_id(cluster, found.id) or found).reports if seen.reachable}
        missing = [name for name in nodes if name not in read and node in (None, name) and not follow]
        down = [name for name in missing if name not in cluster.nodes or not cluster.nodes[name].online]
        for name in missing:
            if name not in down:
                output.note(f"{name} has no log of this run; it may have been deleted.")
        if down:
            raise RankdeckError(f"The lines of {', '.join(down)} are missing: unreachable.", "See `rankdeck status`.")

    common.with_run(common.load(config), run, work)
