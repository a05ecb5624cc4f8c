"""`rankdeck exec`."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import RankdeckError
from . import common, output

if TYPE_CHECKING:
    from ...runner.jobs.execute import Execution

EXAMPLE = "rankdeck exec --nodes laptop,attic -- python -m pip list"


def exec_(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- CMD...", help="A program and its arguments, or one quoted line for sh."),
    ] = None,
    nodes: common.NodesOption = None,
    job: Annotated[
        str | None, typer.Option("--job", metavar="JOB", help="Use this job's nodes and environment.")
    ] = None,
    container: Annotated[bool, typer.Option("--container", help="Run in the node's or job's container.")] = False,
    config: common.ConfigOption = None,
) -> None:
    """Run a command on every node, in the project's folder and with its Python. Equal outputs show once."""
    from ...runner.jobs.execute import Execution, Lines

    common.require_writable()
    settings = common.load(config)
    chosen = settings.job(job) if job or len(settings.jobs) == 1 else None
    names = settings.select(chosen.nodes if job and chosen and nodes is None else common.split_nodes(nodes))
    if job and chosen:
        chosen = dataclasses.replace(chosen, nodes=names)
    live = Lines(output.data) if len(names) == 1 else None
    watch = live.feed if live else None
    with contextlib.closing(Execution(command or (), names, chosen, container)) as execution:
        try:
            common.connected(settings, lambda cluster: execution.run(cluster, output.report, watch))
        finally:
            if live:
                live.flush()
            else:
                _show_folded(execution)
    failed = {node: outcome for node, outcome in execution.outcomes.items() if outcome.verdict}
    for outcome in failed.values():
        if outcome.error:
            output.error(outcome.error)
    if ends := [f"{node} ({outcome.verdict})" for node, outcome in failed.items() if not outcome.error]:
        raise RankdeckError(f"The command failed on {', '.join(ends)}.")
    raise typer.Exit(1 if failed else 0)


def _show_folded(execution: "Execution") -> None:
    from ...runner.jobs.execute import Lines

    for nodes, outcome in execution.folded():
        output.data(f"== {', '.join(nodes)}{f' ({outcome.verdict})' if outcome.verdict else ''}")
        lines = Lines(output.data)
        for data in outcome.output():
            lines.feed(data)
        lines.flush()
