"""`rankdeck stop`."""

from typing import TYPE_CHECKING, Annotated

import typer

from . import common, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck stop finetune"


def stop(
    run: common.RunArgument = None,
    now: Annotated[bool, typer.Option("--now", help="Kill at once, without the job's stop_grace.")] = False,
    config: common.ConfigOption = None,
) -> None:
    """Stop a run and confirm that nothing is left of it. Exits 1 if a node cannot be reached."""
    common.require_writable()

    async def work(cluster: "Cluster", found: "Run") -> None:
        from ...runner.jobs import stop as stopping
        from ...runner.runs.merged import runs

        await stopping.stop(cluster, found, output.report, now)
        output.note(f"{found.job} ({found.id}) {f'had already {found.state}' if found.over else 'is stopped'}.")
        for other in runs(cluster):
            if other.live and other.id != found.id:
                output.note(f"{other.job} ({other.id}) trains on; `rankdeck stop {other.job}` stops it.")

    common.with_run(common.load(config), run, work)
