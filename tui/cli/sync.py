"""`rankdeck sync`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from . import common, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.sync.push import SyncResult

EXAMPLE = "rankdeck sync --nodes laptop --overwrite"


def sync(
    job: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="Whose nodes and `exclude`; else what any job needs.")
    ] = None,
    nodes: common.NodesOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace files changed on a node, keeping a backup there.")
    ] = False,
    same_project: Annotated[
        bool, typer.Option("--same-project", help="Say that the project of this name on the nodes is this one.")
    ] = False,
    config: common.ConfigOption = None,
) -> None:
    """Copy the project's changed files and the jobs' inputs to the nodes. Every launch does this too."""
    from ...runner.findings import by_urgency, has_error
    from ...runner.sync.inputs import send_inputs
    from ...runner.sync.push import list_project, scope, sync_reachable

    common.require_writable()
    settings = dataclasses.replace(common.load(config), joins=same_project)
    names, exclude = scope(settings, job, common.split_nodes(nodes))

    async def work(cluster: "Cluster") -> "SyncResult":
        project = await list_project(settings, exclude)
        result = await sync_reachable(cluster, project, names, output.report, overwrite=overwrite)
        for each in [settings.job(job)] if job else settings.jobs.values():
            reached = [name for name in each.nodes if name in names and name not in result.failures]
            sent = await send_inputs(cluster, each, reached, output.report, overwrite=overwrite)
            result.findings += sent.findings
            result.failures |= sent.failures
        return result

    result = common.connected(settings, work)
    for name in names:
        if name in result.outcomes:
            output.data(f"{name}: {result.outcomes[name]}")
    for finding in by_urgency(result.findings):
        output.report(finding)
    for failure in {failure.message: failure for failure in result.failures.values()}.values():
        output.error(failure)
    raise typer.Exit(1 if result.failures or has_error(result.findings) else 0)
