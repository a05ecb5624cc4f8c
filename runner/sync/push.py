"""Brings the project to the nodes."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..agent.boot import machine_identity
from ..agent.sync import files, receive
from ..agent.sync.receive import Origin, Status
from ..config import Config
from ..errors import RankdeckError
from ..findings import Finding
from ..nodes.cluster import Cluster
from ..reporting import Progress, Report
from ..tasks import cancel, gather_or_cancel, on_each
from ..text import plural, size
from . import findings
from .contents import Contents
from .meter import Meter
from .project import Project
from .send import parts_wanted, send

# A listing of up to so many files goes with the first request, which saves a round trip when something changed.
_SMALL_PROJECT = 500


@dataclass
class SyncResult:
    """`outcomes` has a few words for each node that was reached, and `failures` the others."""

    findings: list[Finding] = field(default_factory=list)
    staged: dict[str, str] = field(default_factory=dict)
    outcomes: dict[str, str] = field(default_factory=dict)
    failures: dict[str, RankdeckError] = field(default_factory=dict)


def scope(config: Config, job: str | None, nodes: Sequence[str] | None) -> tuple[Sequence[str], Sequence[str]]:
    """The nodes and the `exclude` for a sync of `job`. Where none is named, it is a sync for every job."""
    if job or len(config.jobs) == 1:
        chosen = config.job(job)
        return config.select(chosen.nodes if nodes is None else nodes), chosen.exclude
    lists = [each.exclude for each in config.jobs.values()]
    lines = dict.fromkeys(line for exclude in lists for line in exclude)
    common = [line for line in lines if all(line in exclude for exclude in lists)]
    return config.select(nodes), [*common, *(line for line in lines if line[:1] == "!" and line not in common)]


async def list_project(config: Config, exclude: Sequence[str]) -> Project:
    return await asyncio.to_thread(Project, config, exclude)


async def sync_nodes(
    cluster: Cluster,
    project: Project,
    nodes: Sequence[str],
    report: Report,
    *,
    overwrite: bool = False,
    staged_for: str | None = None,
) -> SyncResult:
    """Sync for a launch: the first node that fails ends it for all.

    With `staged_for`, the id of a run being restarted, files wait on the node until its keeper commits them.
    """
    async with _Sync(cluster, project, nodes, report, overwrite, staged_for) as sync:
        await gather_or_cancel(map(sync.perform, nodes))
    return sync.result


async def sync_reachable(
    cluster: Cluster, project: Project, nodes: Sequence[str], report: Report, *, overwrite: bool = False
) -> SyncResult:
    """Sync each node as soon as it is connected. One that fails stops no other."""
    async with _Sync(cluster, project, nodes, report, overwrite, None) as sync:
        outcomes = await on_each(nodes, sync.perform)
    sync.result.failures = {node: error for node, error in outcomes.items() if error}
    return sync.result


def origin_of(config: Config) -> Origin:
    status = config.root.stat()
    return Origin(machine_identity(), status.st_dev, status.st_ino, status.st_ctime_ns)


def uses_project_folder(config: Config, node: str) -> bool:
    return config.nodes[node].local and os.path.realpath(config.workdir(node)) == os.path.realpath(config.root)


class _Sync:
    def __init__(
        self,
        cluster: Cluster,
        project: Project,
        nodes: Sequence[str],
        report: Report,
        overwrite: bool,
        staged_for: str | None,
    ) -> None:
        self._cluster, self._project, self._report = cluster, project, report
        self._overwrite, self._staged_for = overwrite, staged_for
        self._apart = [node for node in nodes if not uses_project_folder(cluster.config, node)]
        self._receivers = {node: asyncio.Event() for node in self._apart if cluster.config.nodes[node].sync}
        self._folders: dict[tuple[str, str], tuple[str, asyncio.Task[Status]]] = {}
        self._meter = Meter(report, "Copying")
        self._warned_of_size = False
        self._resumed: set[str] = set()
        self.result = SyncResult()

    async def __aenter__(self) -> "_Sync":
        self._reading = [asyncio.create_task(self._read())] if self._apart else []
        return self

    async def __aexit__(self, *exception: object) -> None:
        await cancel([*self._reading, *(task for _, task in self._folders.values())])

    async def _read(self) -> Contents:
        paths = self._project.found if self._receivers else filter(files.is_source, self._project.found)
        contents = await asyncio.to_thread(Contents, self._project, paths)
        await self._warn_of_size(contents.unread)
        meter, loop = Meter(self._report, "Reading the project"), asyncio.get_running_loop()
        meter.expect(sum(contents.unread.values()))
        abandoned, unreported = threading.Event(), 0

        def advance(count: int) -> None:
            nonlocal unreported
            if abandoned.is_set():
                raise asyncio.CancelledError
            if (unreported := unreported + count) >= 16 * files.BLOCK:
                loop.call_soon_threadsafe(meter.advance, unreported)
                unreported = 0

        try:
            await asyncio.to_thread(contents.read, advance)
        finally:
            abandoned.set()
        return contents

    async def _warn_of_size(self, sizes: dict[str, int]) -> None:
        if sizes and not self._warned_of_size:
            finding = await asyncio.to_thread(findings.large_project, sizes)
            if finding and not self._warned_of_size:
                self._warned_of_size = True
                self._report(finding)

    async def perform(self, node: str) -> None:
        if node not in self._apart:
            self.result.outcomes[node] = _outcome(Status("same-folder"))
            return
        try:
            await self._cluster.await_first_contact([node])
            self._cluster.agent(node)
            contents = await asyncio.shield(self._reading[0])
            if node not in self._receivers:
                # It may share a disk with a node that does receive.
                await gather_or_cancel(done.wait() for done in self._receivers.values())
            await self._serve(node, contents)
        finally:
            if node in self._receivers:
                self._receivers[node].set()

    async def _serve(self, node: str, contents: Contents) -> None:
        """Of the nodes that share a folder, the first does the work for all."""
        machine, receives = self._cluster.machine(node), node in self._receivers
        folder = machine.identity, machine.workdir
        if folder not in self._folders:
            work = self._update(node, contents) if receives else self._compare(node, contents)
            self._folders[folder] = node, asyncio.create_task(work)
        first, task = self._folders[folder]
        status = await task
        if first in self.result.staged:
            self.result.staged[node] = self.result.staged[first]
        if node != first:
            self.result.outcomes[node] = f"shares its folder with {first}"
        elif receives or status.state == "same-folder":
            self.result.outcomes[node] = _outcome(status)
            self.result.findings += findings.left_alone(node, status)
        else:
            self.result.outcomes[node] = "gets nothing (sync = false)"
            self.result.findings += findings.not_synced(node, status)

    async def _compare(self, node: str, contents: Contents) -> Status:
        config, packed = self._cluster.config, await asyncio.to_thread(lambda: contents.packed_sources)
        agent = self._cluster.agent(node)
        staged = contents.version if self.result.staged else None
        return await agent.call(receive.compare, config.workdir(node), origin_of(config), staged, packed)

    async def _update(self, node: str, contents: Contents) -> Status:
        small = len(contents.entries) + len(self._project.kept) + len(self._project.ignored) <= _SMALL_PROJECT
        status = await self._offer(node, contents, contents.packed if small else None)
        if status.state == "unsure":
            status = await self._offer(node, contents, await asyncio.to_thread(lambda: contents.packed))
        if node in self._resumed and "unsteady" in (status.sources.named | status.others.named).values():
            # What the earlier copy left was damaged, as by a power cut, and has now been dropped.
            status = await self._offer(node, contents, contents.packed)
        if status.state not in ("done", "same-folder"):
            raise RankdeckError(f"{node} did not finish the sync.", "Try again.")
        return status

    async def _offer(self, node: str, contents: Contents, packed: bytes | None) -> Status:
        config, agent = self._cluster.config, self._cluster.agent(node)
        arguments = config.workdir(node), origin_of(config), contents.version, packed, self._overwrite
        async with contextlib.aclosing(agent.stream(receive.survey, *arguments)) as statuses:
            async for status in statuses:
                if status.state == "busy":
                    self._report(Progress(f"Waiting for another sync to {node}"))
                else:
                    return await self._deliver(node, contents, status) if status.state == "open" else status
        return Status("unsure")

    async def _deliver(self, node: str, contents: Contents, status: Status) -> Status:
        agent = self._cluster.agent(node)
        parts = await asyncio.to_thread(parts_wanted, node, contents.entries, status)
        sizes = {path: end - start for _, path, start, end in parts}
        await self._warn_of_size(sizes)
        warned = self._warn_of_runs(node, set())
        if resumed := sum(start for _, _, start, _ in parts):
            self._resumed.add(node)
            self._report(f"{node}: carrying on after the {size(resumed)} that an earlier copy left")
        self._meter.expect(sum(sizes.values()))
        await send(agent, status.session, self._project.root, parts, self._meter.advance)
        # A long copy leaves time for another run to start.
        self._warn_of_runs(node, warned)
        status = await agent.call(receive.finish, status.session, bool(self._staged_for))
        if self._staged_for:
            self.result.staged[node] = contents.version
        return status

    def _warn_of_runs(self, node: str, warned: set[str]) -> set[str]:
        machine = self._cluster.machine(node)
        for via, record in self._cluster.records():
            seen_on = self._cluster.nodes[via].machine
            training = record.alive and record.launched and record.phase != "ended"
            here = seen_on and (seen_on.identity, record.workdir) == (machine.identity, machine.workdir)
            if training and here and record.run != self._staged_for and record.run not in warned:
                warned.add(record.run)
                self._report(findings.folder_in_use(node, machine.workdir, record.job, record.run))
        return warned


def _outcome(status: Status) -> str:
    if status.state == "same-folder":
        return "uses the project folder itself"
    left = status.sources.count + status.others.count
    counts = (status.written, "updated"), (status.removed, "removed"), (left, "left alone")
    done = ", ".join(f"{plural(count, 'file')} {verb}" for count, verb in counts if count) or "up to date"
    return f"{done}; the node's own versions are in {status.backup}" if status.backup else done
