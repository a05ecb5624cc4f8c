"""Looks at the project and the nodes, and decides what `setup` will do. It changes nothing."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..agent.setup.builds import Build
from ..agent.setup.survey import BuildTools, survey
from ..config import Config
from ..doctor.torch_builds import TorchBuild
from ..doctor.torch_choice import Hardware, choose, parse_pin, parse_version
from ..errors import RankdeckError, UsageError
from ..nodes.cluster import Cluster
from ..tasks import on_each
from .needs import find_needs
from .recipes import TORCH_INDEX, Method, Order, choose_method
from .wheels import read_wheelhouse

_ADDRESS = re.compile(r"file://\S+|https?://([^\s/\[\]]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[!-~]*)?")
_WAIT_FOR_OTHERS = 3.0
"""Nodes that are not being set up are only consulted, so a dead one is not waited for."""


@dataclass(frozen=True)
class SetupOptions:
    """The flags of `rankdeck setup`. `file` is --from."""

    nodes: Sequence[str] | None = None
    file: Path | None = None
    wheels: Path | None = None
    torch: str | None = None
    torch_index: str | None = None
    rebuild: bool = False


@dataclass(frozen=True)
class SetupNode:
    """One account on one machine, whose `nodes` share an environment. It has a fitting `build`, or a `method`."""

    nodes: tuple[str, ...]
    survey: BuildTools
    build: Build | None
    method: Method | None


@dataclass(frozen=True)
class SetupPlan:
    """Each of `nodes` is in a site, `skipped` or `failed`. `peers` are the same order's builds on other nodes."""

    nodes: tuple[str, ...]
    order: Order
    sites: Mapping[str, SetupNode]
    skipped: Mapping[str, str]
    failed: Mapping[str, RankdeckError]
    peers: Mapping[str, Build]


def _reason_to_skip(config: Config, name: str) -> str | None:
    node, jobs = config.nodes[name], [job for job in config.jobs.values() if name in job.nodes]
    if node.container or (jobs and all(job.container for job in jobs)):
        return "its packages come from the container's image"
    return f"keeps its own Python, {node.python} (`python` in cluster.toml)" if node.python else None


async def make_plan(cluster: Cluster, options: SetupOptions) -> SetupPlan:
    config = cluster.config
    nodes = config.select(options.nodes)
    torch_index = options.torch_index or TORCH_INDEX
    if not _ADDRESS.fullmatch(torch_index):
        raise UsageError("--torch-index must be an address.", f"Give a mirror of {TORCH_INDEX}.")
    needs = find_needs(config, options.file, None if options.torch is None else parse_pin(options.torch))
    wheels = await asyncio.to_thread(read_wheelhouse, options.wheels) if options.wheels else None
    skipped = {name: why for name in nodes if (why := _reason_to_skip(config, name))}

    async def look(name: str) -> BuildTools:
        await cluster.await_first_contact([name], None if name in nodes and name not in skipped else _WAIT_FOR_OTHERS)
        if config.nodes[name].python:
            await cluster.python(name)
        return await cluster.agent(name).call(survey, config.name)

    answers = await on_each(config.nodes, look)
    surveys = {name: answer for name, answer in answers.items() if isinstance(answer, BuildTools)}
    failed = {n: error for n in nodes if n not in skipped and isinstance(error := answers[n], RankdeckError)}
    building = [name for name in nodes if name not in skipped and name not in failed]
    torch = None
    if needs.pin is not None and building:
        machines = [_hardware(cluster, name) for name in building]
        torch = choose(machines, needs.pin, _installed(cluster, surveys), wheels.torch if wheels else None)
    order = Order(needs, torch, wheels, torch_index)

    accounts: dict[tuple[str, str], list[str]] = {}
    for name in building:
        machine = cluster.nodes[name].machine
        assert machine
        accounts.setdefault((machine.identity, machine.home), []).append(name)
    sites = {}
    for first, *others in accounts.values():
        build = None if options.rebuild else _fitting_build(surveys[first], order)
        try:
            method = choose_method(order, first, {name: surveys[name] for name in building})
        except RankdeckError as error:
            if not build:
                failed.update(dict.fromkeys([first, *others], error))
                continue
            method = None
        sites[first] = SetupNode((first, *others), surveys[first], build, method)
    idle = {name: _fitting_build(each, order) for name, each in surveys.items() if name not in nodes}
    return SetupPlan(nodes, order, sites, skipped, failed, {name: build for name, build in idle.items() if build})


def _fitting_build(found: BuildTools, order: Order) -> Build | None:
    """One that waits to be switched to is newer than the active one."""
    fitting = [build for build in found.builds if build.recipe == order.digest]
    return min(fitting, key=lambda build: build.name == found.active, default=None)


def _hardware(cluster: Cluster, name: str) -> Hardware:
    state, chosen = cluster.nodes[name], cluster.config.nodes[name].gpus
    assert state.machine
    if chosen == ():
        return Hardware(name, architecture=state.machine.architecture)
    gpus = tuple(gpu for gpu in state.gpus if chosen is None or gpu.index in chosen or gpu.uuid in chosen)
    return Hardware(name, gpus, state.machine.driver, state.machine.architecture)


def _installed(cluster: Cluster, surveys: Mapping[str, BuildTools]) -> list[TorchBuild]:
    """The builds to match: first those in the user's own environments, which cannot be changed."""
    states = [cluster.nodes[name] for name in surveys if cluster.config.nodes[name].python]
    versions = [state.python.torch for state in states if state.python]
    versions += [
        build.packages.get("torch") for each in surveys.values() for build in each.builds if build.name == each.active
    ]
    return [TorchBuild.of(version) for version in map(parse_version, versions) if version]


def describe(plan: SetupPlan) -> list[str]:
    """What is to be installed, in words."""
    order = plan.order
    torch = f", with torch {order.torch}" if order.torch else ""
    offline = f", from the wheels in {order.wheels.folder}" if order.wheels else ""
    return [f"Packages for {order.needs.source}{torch}{offline}.", *order.needs.notes]


def intention(plan: SetupPlan, node: str) -> str:
    """What would happen to `node`."""
    if node in plan.skipped:
        return f"skipped: {plan.skipped[node]}"
    if node in plan.failed:
        return "cannot be set up"
    first, site = next((first, site) for first, site in plan.sites.items() if node in site.nodes)
    if node != first:
        return f"shares the environment of {first}"
    if site.build:
        return (
            "up to date" if site.build.name == site.survey.active else "would switch to the environment built earlier"
        )
    assert site.method
    python = site.method.python if "/" in site.method.python else f"Python {site.method.python}, which it fetches"
    return f"would build with {site.method.tool} on {python}"
