"""Looks at the project and the nodes, and decides what `setup` will do. It changes nothing."""

import asyncio
import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..agent.setup.builds import Build, BuildTools, survey
from ..config import Config
from ..doctor.rules.case import comparison
from ..doctor.torch_builds import TorchBuild
from ..doctor.torch_choice import Hardware, parse_pin, parse_version
from ..errors import RankdeckError, UsageError
from ..nodes.cluster import Cluster
from ..tasks import on_each
from .chooser import TorchChooser
from .needs import find_needs
from .recipes import TORCH_INDEX, Method, Order, choose_method, read_wheelhouse, require_room

_ADDRESS = re.compile(r"file://\S+|https?://([^\s/\[\]]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[!-~]*)?")
_OF_CUDA = ("nvidia-", "cuda-")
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
    order: Order


@dataclass(frozen=True)
class SetupPlan:
    """Each of `nodes` is in `sites`, `skipped` or `failed`. `peers` are the same order's builds on other nodes.

    A site's own order differs from `order` at most in the CUDA flavour of its torch.
    """

    nodes: tuple[str, ...]
    order: Order
    sites: Mapping[str, SetupNode]
    skipped: Mapping[str, str]
    failed: Mapping[str, RankdeckError]
    peers: Mapping[str, Build]

    @property
    def mixes_flavours(self) -> bool:
        return len({site.order.torch for site in self.sites.values()}) > 1

    def comparable(self, packages: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
        """Each node's packages, without what is meant to differ between CUDA flavours: labels and CUDA's libraries."""
        if not self.mixes_flavours:
            return {node: dict(held) for node, held in packages.items()}
        return {
            node: {name: version.partition("+")[0] for name, version in held.items() if not name.startswith(_OF_CUDA)}
            for node, held in packages.items()
        }


def _reason_to_skip(config: Config, name: str) -> str | None:
    node, jobs = config.nodes[name], [job for job in config.every_job() if name in job.nodes]
    if node.container or (jobs and all(job.container for job in jobs)):
        return "its packages come from the container's image"
    return f"keeps its own Python, {node.python} (`python` in cluster.toml)" if node.python else None


async def make_plan(cluster: Cluster, options: SetupOptions) -> SetupPlan:
    config = cluster.config
    nodes = config.select(options.nodes)
    torch_index = options.torch_index or TORCH_INDEX
    if not _ADDRESS.fullmatch(torch_index):
        raise UsageError("--torch-index must be an address.", f"Give a mirror of {TORCH_INDEX}.")
    override = None if options.torch is None else parse_pin(options.torch)
    choices = await asyncio.to_thread(find_needs, config, options.file, override, bool(options.wheels))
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
    accounts: dict[tuple[str, str], list[str]] = {}
    for name in building:
        machine = cluster.nodes[name].machine
        assert machine
        accounts.setdefault((machine.identity, machine.home), []).append(name)
    machines = [_hardware(cluster, name, sharing) for sharing in accounts.values() for name in sharing]
    chooser = TorchChooser(machines, _installed(cluster, surveys), wheels.torch if wheels else None, override)
    needs, torch = chooser.among(choices)
    order = Order(needs, next(iter(torch.values()), None), wheels, torch_index, override is not None)
    # An environment that exists has settled the question, and a new release must not unsettle it.
    if torch and (options.rebuild or not any(_fitting_build(each, order) for each in surveys.values())):
        env = config.nodes[building[0]].env
        needs, torch = await asyncio.to_thread(chooser.as_packages_demand, needs, torch, config.root, env)
        order = dataclasses.replace(order, needs=needs, torch=next(iter(torch.values())))
    sites = {}
    for first, *others in accounts.values():
        own = dataclasses.replace(order, torch=torch.get(first))
        build = None if options.rebuild else _fitting_build(surveys[first], own)
        try:
            method = choose_method(own, first, {name: surveys[name] for name in building})
            if not build:
                require_room(own, first, surveys[first])
        except RankdeckError as error:
            if not build:
                failed.update(dict.fromkeys([first, *others], error))
                continue
            method = None
        sites[first] = SetupNode((first, *others), surveys[first], build, method, own)
    idle = {name: _fitting_build(each, order) for name, each in surveys.items() if name not in nodes}
    return SetupPlan(nodes, order, sites, skipped, failed, {name: build for name, build in idle.items() if build})


def _fitting_build(found: BuildTools, order: Order) -> Build | None:
    """The node's build for `order`, if it has one. An inactive one is preferred, as it is the newer."""
    fitting = [build for build in found.builds if build.recipe == order.digest]
    return min(fitting, key=lambda build: build.name == found.active, default=None)


def _hardware(cluster: Cluster, name: str, sharing: Sequence[str]) -> Hardware:
    """The GPUs that the node's torch must suit: those of all the nodes `sharing` its environment."""
    state, keys = cluster.nodes[name], [cluster.config.nodes[node].gpus for node in sharing]
    assert state.machine
    if all(chosen == () for chosen in keys):
        return Hardware(name, architecture=state.machine.architecture)
    used = (gpu for gpu in state.gpus if any(key is None or gpu.index in key or gpu.uuid in key for key in keys))
    return Hardware(name, tuple(used), state.machine.driver, state.machine.architecture)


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
    if plan.mixes_flavours:
        builds = {node: str(site.order.torch) for site in plan.sites.values() for node in site.nodes}
        torch = f", with torch {comparison(builds, ' and ')}"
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
    tool = site.method.tool if site.method.program else "uv, which it fetches,"
    return f"would build with {tool} on {python}"
