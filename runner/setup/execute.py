"""Carries a plan out: builds on all nodes at once, levels their versions, switches over, and checks."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib.metadata
import io
import time
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from packaging.specifiers import SpecifierSet

from ..agent.model.readings import Python
from ..agent.setup import builds, install
from ..agent.setup.builds import Build
from ..agent.sync.inputs import Place
from ..errors import RankdeckError
from ..nodes.cluster import Cluster
from ..reporting import Progress, Report
from ..sync.contents import Contents
from ..sync.project import Tree
from ..sync.push import list_project, sync_nodes
from ..sync.transfer import Transfer
from ..tasks import on_each
from ..text import duration, plural
from .needs import TRAINER_PYTHON
from .plan import SetupOptions, SetupPlan, describe, make_plan
from .recipes import differences, oldest, recipe_for
from .uv_project import LOCK


@dataclass(frozen=True)
class BuildResult:
    """How one node's setup ended. `python` and `torch` are the versions that a run would use now."""

    state: Literal["built", "up to date", "skipped", "failed"]
    python: str | None = None
    torch: str | None = None
    detail: str = ""


@dataclass(frozen=True)
class Result:
    """How `setup` ended. `differences` gives each node's version of each package that is not the same everywhere."""

    nodes: Mapping[str, BuildResult]
    errors: Sequence[RankdeckError]
    differences: Mapping[str, Mapping[str, str]]

    @property
    def ok(self) -> bool:
        return not self.errors and "torch" not in self.differences


async def set_up(cluster: Cluster, options: SetupOptions, report: Report) -> Result:
    """One node's failure is in the result. Raises, with nothing changed, where no plan can be made."""
    report(Progress("Looking at the nodes"))
    plan = await make_plan(cluster, options)
    if plan.sites:
        for line in describe(plan):
            report(line)
    return await _Setup(cluster, plan, report).run()


class _Setup:
    def __init__(self, cluster: Cluster, plan: SetupPlan, report: Report) -> None:
        self._cluster, self._plan, self._report = cluster, plan, report
        self._project = cluster.config.name
        self._builds = {node: site.build for node, site in plan.sites.items() if site.build}
        self._failed = dict(plan.failed)
        self._doing: dict[str, str] = {}
        self._reading_wheels = asyncio.Lock()
        self._wheels: tuple[Transfer, Contents] | None = None

    async def run(self) -> Result:
        sites = self._plan.sites
        if missing := [node for node in sites if node not in self._builds]:
            self._note_failures(await on_each(missing, self._build))
        if any(build.name != sites[node].survey.active for node, build in self._builds.items()):
            await self._level()
        self._note_failures(await on_each(list(self._builds), self._activate))
        return await self._check()

    def _note_failures(self, results: Mapping[str, object]) -> None:
        for node, result in results.items():
            if isinstance(result, RankdeckError):
                self._failed.update(dict.fromkeys(self._plan.sites[node].nodes, result))
                self._builds.pop(node, None)

    def _show(self, node: str, text: str) -> None:
        self._doing[node] = text
        room = max(16, 100 // len(self._doing))
        self._report(Progress(" | ".join(f"{name}: {doing[:room]}" for name, doing in self._doing.items())))

    async def _build(self, node: str, pins: Sequence[str] = ()) -> None:
        """Builds the node's environment. With `pins`, it changes the new build to hold those versions."""
        config, order, method = self._cluster.config, self._plan.sites[node].order, self._plan.sites[node].method
        assert method
        began, agent = time.monotonic(), self._cluster.agent(node)
        recipe = recipe_for(order, method, config.workdir(node), config.nodes[node].env)
        try:
            if recipe.workdir and not pins:
                await self._send_project(node)
            recipe = dataclasses.replace(
                recipe, wheels=await self._send_wheels(node), constraints=(*recipe.constraints, *pins)
            )
            pip = _pip_archive() if method.needs_pip else b""
            steps = agent.stream(install.build, self._project, recipe, pip, self._builds[node].name if pins else None)
            built: Build | None = None
            async with contextlib.aclosing(steps):
                async for step in steps:
                    built = step.build
                    if step.lasting and not pins:
                        self._report(f"{node}: {step.text}")
                    self._show(node, step.text)
            if not built:
                raise RankdeckError(f"{node}: the build ended without an environment.", "Run `rankdeck setup` again.")
        except RankdeckError:
            if not pins:
                self._report(f"{node}: failed")
            raise
        finally:
            self._doing.pop(node, None)
        self._builds[node] = built
        if not pins:
            self._report(f"{node}: {plural(len(built.packages), 'package')} in {duration(time.monotonic() - began)}")

    async def _send_project(self, node: str) -> None:
        self._show(node, "sending the project")
        config = self._cluster.config
        exclude = [pattern for job in config.jobs.values() for pattern in job.exclude]
        if (project := self._plan.order.needs.uv) and project.is_locked:
            # Many projects keep the lock file out of git.
            exclude.append(f"!{LOCK}")
        synced = await sync_nodes(self._cluster, await list_project(config, exclude), [node], self._report)
        for finding in synced.findings:
            self._report(finding)

    async def _send_wheels(self, node: str) -> str | None:
        if not (house := self._plan.order.wheels):
            return None
        if self._cluster.config.nodes[node].local:
            return str(house.folder)
        async with self._reading_wheels:
            if not self._wheels:
                tree = Tree(str(house.folder))
                tree.found.update(house.files)
                transfer = Transfer(tree, "the wheels", self._report, overwrite=True)
                self._wheels = transfer, await transfer.read(tree.found)
        transfer, contents = self._wheels
        place = Place(f"{self._plan.sites[node].survey.folder}/wheelhouse")
        await transfer.update(self._cluster.agent(node), place, contents)
        return place.root

    def _packages(self) -> dict[str, dict[str, str]]:
        return {node: build.packages for node, build in {**self._builds, **self._plan.peers}.items()}

    async def _level(self) -> None:
        """Brings all nodes to the oldest version of each package. Other Pythons, or other days, resolve differently."""
        needs = self._plan.order.needs
        if needs.conda or needs.pin is None or (needs.uv and needs.uv.is_locked):
            return
        packages = self._plan.comparable(self._packages())
        differing = differences(packages)
        wanted = {name: version for name, held in differing.items() if (version := oldest(list(held.values())))}
        ahead = {
            node: names
            for node in self._builds
            if self._plan.sites[node].method
            and (names := [name for name, version in wanted.items() if packages[node].get(name, version) != version])
        }
        for node, names in ahead.items():
            self._report(f"{node}: matching the other nodes' {', '.join(names)}")
        pins = [f"{name}=={version}" for name, version in wanted.items()]
        for result in (await on_each(ahead, lambda node: self._build(node, pins))).values():
            if isinstance(result, RankdeckError):
                self._report(result.message)

    async def _activate(self, node: str) -> None:
        if (name := self._builds[node].name) != self._plan.sites[node].survey.active:
            await self._cluster.agent(node).call(builds.activate, self._project, name)

    async def _check(self) -> Result:
        """Asks each node which Python a run would get, rather than trusting the installer."""
        plan, config = self._plan, self._cluster.config
        owners = {node: first for first, site in plan.sites.items() for node in site.nodes if first in self._builds}
        own = [node for node in plan.skipped if config.nodes[node].python and not config.nodes[node].container]
        pythons = await on_each([*owners, *own], lambda node: self._cluster.python(node, refresh=True))
        outcomes, packages = {}, self._packages()
        for node in plan.nodes:
            python = pythons.get(node)
            if isinstance(python, RankdeckError) and node in owners:
                self._failed[node] = python
            elif isinstance(python, Python) and node in owners and "torch" not in packages[owners[node]]:
                self._failed[node] = RankdeckError(
                    f"{node}: the environment has no torch, so runs would use {python.path}.",
                    f"Add torch to {plan.order.needs.source}.",
                )
            if node in self._failed:
                outcomes[node] = BuildResult("failed")
            elif python is None or isinstance(python, RankdeckError):
                outcomes[node] = BuildResult("skipped", detail=plan.skipped[node])
            elif node in own:
                outcomes[node] = BuildResult("skipped", python.version, python.torch, plan.skipped[node])
                packages[node] = {"torch": python.torch or "none"}
            else:
                build = self._builds[owners[node]]
                is_new = build.name != plan.sites[owners[node]].survey.active
                state: Literal["built", "up to date"] = "built" if is_new else "up to date"
                outcomes[node] = BuildResult(state, python.version, python.torch, self._remark(build, python.path))
                packages[node] = {**build.packages, **({"torch": python.torch} if python.torch else {})}
        # Only the label-less name of a peer's torch is known, and its recipe has the same build.
        for node in plan.peers:
            packages[node] = {name: version for name, version in packages[node].items() if name != "torch"}
        return Result(outcomes, list(dict.fromkeys(self._failed.values())), differences(plan.comparable(packages)))

    def _remark(self, build: Build, path: str) -> str:
        if self._plan.order.needs.has_trainer and not SpecifierSet(TRAINER_PYTHON).contains(build.python):
            return f"{path}; the trainer's language models need Python 3.11, and are left out"
        return path


@functools.cache
def _pip_archive() -> bytes:
    """This machine's pip, which is pure Python, to unpack into a node's site-packages."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for file in importlib.metadata.files("pip") or ():
            if file.parts[0] != ".." and file.suffix != ".pyc":
                archive.write(file.locate(), str(file))
    return buffer.getvalue()
