"""Brings what the nodes wrote back to the operator."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..agent.runs import clean
from ..agent.sync import files, receive
from ..config import Config
from ..errors import RankdeckError, UsageError
from ..nodes.cluster import Cluster
from ..reporting import Progress, Report
from ..runs.merged import Run
from ..tasks import on_each
from .fetch import Fetch, Fetched, is_safe
from .push import uses_project_folder
from .transfer import Meter, origin_of

DEFAULT_FOLDER = "pulled"


async def pull(
    cluster: Cluster,
    nodes: Sequence[str],
    report: Report,
    paths: Sequence[str] = (),
    to: Path | None = None,
    overwrite: bool = False,
) -> dict[str, Fetched | RankdeckError | None]:
    """Fetch `paths`, or all that sync did not write, into a folder for each node below `to`.

    A node whose workdir is the project folder has nothing to fetch, and its result is None.
    """
    config, meter = cluster.config, Meter(report, "Fetching")
    wanted = [_inside_workdir(path) for path in paths]
    inputs = [path for job in config.jobs.values() for path in job.inputs if files.is_plain(path)]
    folders = {node: Path(os.path.abspath(to or config.root / DEFAULT_FOLDER), node) for node in nodes}
    for folder in folders.values() if to else ():
        _refuse_project_code(config, folder)

    async def fetch(node: str) -> Fetched | None:
        if uses_project_folder(config, node):
            return None
        await cluster.await_first_contact([node])
        agent, workdir = cluster.agent(node), config.workdir(node)
        if await agent.call(receive.is_origin, workdir, origin_of(config.root)):
            return None
        report(Progress(f"Looking through the files on {node}"))
        return await Fetch(agent, workdir, folders[node], overwrite, meter).perform(wanted, inputs)

    return await on_each(nodes, fetch)


async def pull_run(
    cluster: Cluster,
    run: Run,
    report: Report,
    paths: Sequence[str] = (),
    to: Path | None = None,
    overwrite: bool = False,
    nodes: Sequence[str] | None = None,
    readonly: bool = False,
) -> dict[str, Fetched | RankdeckError | None]:
    """Fetch `paths`, or all that a queued run wrote, into `RUN/NODE` below `to`.

    Unless `readonly`, a node notes that an ended run's output was fetched whole, for `clean` to know.
    """
    if not run.settings.queued:
        raise UsageError(
            f"{run.id} was not queued, so it wrote into the workdir that all plain runs share.",
            "`rankdeck pull` fetches from there. `rankdeck run --queue` gives a run a folder of its own.",
        )
    if not run.own_folders:
        raise UsageError(f"{run.id} has not started, so it has no output.", f"`rankdeck show {run.id}` says why.")
    wanted, meter = [_inside_workdir(path) for path in paths], Meter(report, "Fetching")
    top = Path(os.path.abspath(to or cluster.config.root / DEFAULT_FOLDER), run.id)
    # A node that is out of reach has sent no record, and is to be named as failed.
    names = dict.fromkeys([*run.own_folders, *(node for node in run.unseen if node in cluster.nodes)])

    async def fetch(node: str) -> Fetched | None:
        agent, folder = cluster.agent(node), run.own_folders.get(node)
        if not folder:
            return Fetched(top / node)
        if takes_all := run.over and not (readonly or paths):
            await agent.call(clean.note_output, folder)
        result = await Fetch(agent, folder, top / node, overwrite, meter).perform(wanted)
        if takes_all and not result.missed:
            await agent.call(clean.mark_pulled, folder)
        return result

    return await on_each((node for node in names if nodes is None or node in nodes), fetch)


def _inside_workdir(path: str) -> str:
    plain = os.path.normpath(path)
    if not path or path.startswith("~/") or not (plain == "." or files.is_plain(plain)):
        raise UsageError(
            f"`{path}` is not inside the project's folder on the nodes.",
            "Give a path that starts there, such as `checkpoints`.",
        )
    if plain != "." and not is_safe(plain):
        raise UsageError(f"`{path}` is never fetched.", "`rankdeck exec` can show it, or copy it elsewhere.")
    return plain


def _refuse_project_code(config: Config, folder: Path) -> None:
    """Refuse to fetch into a folder of the project's code: pull's marker would hide it from every later sync."""
    root, folder = config.root.resolve(), Path(os.path.realpath(folder))
    unmarked = folder.is_relative_to(root) and not (folder / files.OUTPUT_MARKER).exists()
    if root.is_relative_to(folder) or (unmarked and any(folder.rglob("*.py"))):
        raise UsageError(f"{folder} holds the project's code.", "Choose another folder with --to.")
