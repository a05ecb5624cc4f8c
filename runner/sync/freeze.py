"""Freezes the project for queued runs: sends it, as it is now, to where no later sync changes it."""

import asyncio
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Sequence

from ..agent.sync import files, frozen, listing, outputs
from ..agent.sync.listing import ListedFile, Listing
from ..config import Job
from ..errors import RankdeckError, UsageError
from ..findings import has_error
from ..nodes import ownership
from ..nodes.cluster import Cluster
from ..reporting import Progress, Report
from ..tasks import gather_or_cancel
from .findings import code_in_shared
from .inputs import list_input, send_inputs
from .project import Project
from .push import identify, unsent_code
from .relay import relay
from .transfer import Transfer


async def freeze(cluster: Cluster, job: Job, project: Project, nodes: Sequence[str], run: str, report: Report) -> str:
    """Bring the project and the job's inputs to `nodes`, and return the id from which a run's folder is made.

    The inputs that lie in the project are frozen with it. The others are sent as for any run. `run` is the id of the
    first run that will use the code.
    """
    if unsent := code_in_shared(None, await unsent_code(cluster.config, project)):
        raise RankdeckError(f"{job.name} was not queued.", findings=unsent)
    config, inside = cluster.config, await _send_outer_inputs(cluster, job, nodes, report)
    transfer = Transfer(project, "the project", report, overwrite=False, warns_of_size=True)
    entries = (await transfer.read(path for path in project.found if not files.within(path, inside))).entries
    for path in inside:
        entries += await _input_entries(project.root, path, report)
    # Two inputs may overlap.
    entries = list({entry.path: entry for entry in entries}.values())
    packed = await asyncio.to_thread(listing.pack, Listing(entries, [], []))
    code = hashlib.sha256(packed).hexdigest()[:32]

    async def deliver(node: str) -> None:
        agent, lacking = cluster.agent(node), []
        # The last offer confirms. One more is for a half-sent file that an earlier copy left damaged.
        for _ in range(3):
            async with contextlib.aclosing(
                agent.stream(frozen.offer, config.workdir(node), code, run, packed)
            ) as statuses:
                async for status in statuses:
                    if status.state == "done":
                        return
                    if status.state == "open":
                        await transfer.send(agent, entries, status)
                        lacking = [entries[number].path for number, _ in status.wanted]
                        break
                    report(Progress(f"Waiting for another sync to {node}"))
        raise RankdeckError(
            f"{', '.join(lacking[:5])} changed while the project was being frozen for {node}.",
            "Try again, or list files that keep changing in .gitignore or the job's `exclude`.",
        )

    await gather_or_cancel(map(deliver, nodes))
    return code


async def bring(cluster: Cluster, job: Job, code: str, nodes: Sequence[str], run: str, report: Report) -> None:
    """Have code that was frozen earlier on all of `nodes`, for `run`. Those that lack it get it from another node."""
    workdir, online = cluster.config.workdir, [name for name, node in cluster.nodes.items() if node.online]
    claims = await gather_or_cancel(cluster.agent(node).call(frozen.claim, workdir(node), code, run) for node in online)
    holders = [node for node, has in zip(online, claims, strict=True) if has]
    if not (lacking := [node for node in nodes if node not in holders]):
        return
    if not holders:
        raise RankdeckError("The run's frozen code is on no node in reach.", "`rankdeck restart` freezes today's.")
    await _send_outer_inputs(cluster, job, lacking, report)
    source = cluster.agent(holders[0])
    root, paths = await source.call(frozen.files_of, workdir(holders[0]), code)
    listed = [file async for page in source.stream(outputs.find, root, paths, []) for file in page]
    for node in lacking:
        folder = f"{workdir(node)}/{files.STORE}/frozen/{code}.{run}"
        await relay(source, root, listed, cluster.agent(node), folder, report)
        await cluster.agent(node).call(frozen.take_in, workdir(node), folder, code, run)


async def _send_outer_inputs(cluster: Cluster, job: Job, nodes: Sequence[str], report: Report) -> list[str]:
    """Send the job's inputs that lie outside the project. Returns those that lie inside."""
    if far := next((path for path in job.inputs if path.startswith("../../")), None):
        raise UsageError(
            f"A queued run has a folder of its own, from which the input {far} cannot be reached.",
            "Start the path with ~/ or /, in `inputs` and in the script.",
        )
    config = cluster.config
    if marks := await identify(config, report):
        await gather_or_cancel(ownership.claim(cluster.agent(node), config, marks) for node in nodes)
    inside = [path for path in job.inputs if _is_in_project(path, str(config.root))]
    others = tuple(path for path in job.inputs if path not in inside)
    sent = await send_inputs(cluster, dataclasses.replace(job, inputs=others), nodes, report)
    for failure in sent.failures.values():
        raise failure
    if has_error(sent.findings):
        raise RankdeckError(f"{job.name} was not queued.", findings=sent.findings)
    for finding in sent.findings:
        report(finding)
    return inside


def _is_in_project(path: str, root: str) -> bool:
    return files.is_plain(path) and not path.startswith((files.HUB, "~")) and os.path.exists(f"{root}/{path}")


async def _input_entries(root: str, path: str, report: Report) -> list[ListedFile]:
    """The files of the input at `path`, by their paths from the project's folder."""
    tree = await asyncio.to_thread(list_input, f"{root}/{path}", "workdir")
    contents = await Transfer(tree, path, report, overwrite=False).read(tree.found)
    folder = path if os.path.isdir(f"{root}/{path}") else files.parent(path)
    entries = [entry._replace(path=os.path.join(folder, entry.path)) for entry in contents.entries]
    return entries or [ListedFile(path, files.FOLDER, 0, 0)]
