"""Finds out which nodes can log in to which, plans a tunnel from that, and holds one up for a test."""

import asyncio
import contextlib
import dataclasses
import random
import secrets
from collections.abc import AsyncIterator, Iterable, Sequence

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from ..agent.model.tunnel_plan import INTERFACE, TunnelLink, TunnelNode, TunnelPlan, routes_from
from ..agent.network.dial import Probe
from ..agent.tunnel import key_lines, trial
from ..agent.tunnel.ssh import key_seed
from ..config.target import parse_target
from ..errors import RankdeckError
from ..findings import by_urgency
from ..nodes.cluster import Cluster
from ..rank import preload
from ..tasks import cancel, gather_or_cancel, on_each, uninterrupted
from . import tunnel_routes
from .links import PairLink
from .probing import describe_host
from .report import NetworkReport, lost
from .rules import tunnel as rules
from .tunnel_routes import Pair, TunnelHost

MEDIUM = "SSH tunnel"


def with_keys(plan: TunnelPlan, run_key: str) -> TunnelPlan:
    """`plan` with the public halves of the login keys that the nodes derive from `run_key`."""

    def public_key(node: TunnelNode) -> str:
        private = Ed25519PrivateKey.from_private_bytes(key_seed(run_key, node.name))
        return private.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()

    nodes = tuple(dataclasses.replace(node, public_key=public_key(node)) for node in plan.nodes)
    return dataclasses.replace(plan, nodes=nodes)


async def check_tunnel(cluster: Cluster, nodes: Sequence[str], patience: float, hurry: bool) -> NetworkReport:
    """Plan a tunnel between `nodes`, from real logins with a key that is gone again when this returns.

    `patience` is the seconds to wait for an sshd. With `hurry`, a pair's other direction is not waited for.
    """
    answers = await on_each(nodes, lambda node: _describe(cluster, node))
    hosts = [answer for answer in answers.values() if isinstance(answer, TunnelHost)]
    findings = [lost(node, answer) for node, answer in answers.items() if isinstance(answer, RankdeckError)]
    names = [each.name for each in hosts]
    async with contextlib.aclosing(_LoginTrial(cluster, hosts, patience, hurry)) as logins:
        await logins.try_pairs(wanted := tunnel_routes.wanted_pairs(names))
        await logins.try_pairs(pair for pair in tunnel_routes.pairs_apart(names, logins.links) if pair not in wanted)
    plan = TunnelPlan(tunnel_routes.place_nodes(hosts, random.SystemRandom()), logins.links)
    findings += rules.judge(hosts, plan.links, logins.results, logins.failed)
    for each in hosts:
        architecture = cluster.machine(each.name).architecture
        if not preload.is_built(architecture):
            findings.append(rules.no_library(each.name, architecture))
    routes = dict.fromkeys(nodes, ("127.0.0.1", "lo")) | {node.name: (node.address, INTERFACE) for node in plan.nodes}
    return NetworkReport(routes, _pair_links(plan), by_urgency(findings), dict.fromkeys(names, MEDIUM), tunnel=plan)


async def _describe(cluster: Cluster, node: str) -> TunnelHost:
    facts = await cluster.agent(node).call(trial.tunnel_facts)
    host, link, settings = describe_host(cluster, node, facts.network), cluster.link(node), cluster.config.nodes[node]
    operator = [name for name, each in cluster.config.nodes.items() if each.local and cluster.nodes[name].online]
    is_operator = any(cluster.machine(name).identity == host.identity for name in operator)
    if link.host_key:
        reached = (host.reached_at, link.port) if host.reached_at and link.port else None
        return TunnelHost(host, facts, reached, facts.sshd_port or link.port or 22, (link.host_key,), is_operator)
    # This machine: its sshd is optional, and its host keys are read from its own disk.
    port = (parse_target(settings.host).port if settings.host else None) or facts.sshd_port or 22
    return TunnelHost(host, facts, None, port if port in facts.taken_ports else None, facts.host_keys, is_operator)


def _pair_links(plan: TunnelPlan) -> list[PairLink]:
    links = []
    for source in plan.nodes:
        routes = routes_from(source.name, plan.links)
        for target in plan.nodes:
            link = PairLink(source.name, target.name, target.address)
            if target is source:
                continue
            if target.machine == source.machine:
                links.append(dataclasses.replace(link, local=True))
            elif target.name in routes:
                links.append(dataclasses.replace(link, ephemeral=Probe("open", 0), via=routes[target.name][:-1]))
            else:
                links.append(dataclasses.replace(link, ephemeral=Probe("no route", 0)))
    return links


class _LoginTrial:
    """`failed` has the nodes that could not let their peers in, or could not try, and why."""

    def __init__(self, cluster: Cluster, hosts: Sequence[TunnelHost], patience: float, hurry: bool) -> None:
        self._cluster, self._patience, self._hurry = cluster, patience, hurry
        self._hosts, self._key = {each.name: each for each in hosts}, secrets.token_hex(32)
        self._plan = with_keys(TunnelPlan(tunnel_routes.place_nodes(hosts, random.SystemRandom())), self._key)
        self._admitting: set[str] = set()
        self._streams = contextlib.AsyncExitStack()
        self.results: list[trial.LoginResult] = []
        self.failed: dict[str, RankdeckError] = {}

    @property
    def links(self) -> tuple[TunnelLink, ...]:
        return tunnel_routes.choose_links(result.link for result in self.results if not result.problem)

    async def aclose(self) -> None:
        async with self._streams:
            await _revoke(self._cluster, map(self._plan.node, self._admitting))

    async def try_pairs(self, pairs: Iterable[Pair]) -> None:
        everyone, wishes = [each.host for each in self._hosts.values()], list[TunnelLink]()
        for one, other in ((self._hosts[a], self._hosts[b]) for a, b in pairs):
            if one.host.identity == other.host.identity:
                self.results.append(trial.LoginResult(TunnelLink(one.name, other.name)))
            else:
                wishes += tunnel_routes.logins_to_try(one, other, everyone)
                wishes += tunnel_routes.logins_to_try(other, one, everyone)
        await gather_or_cancel(map(self._admit, {link.server for link in wishes} - self._admitting - {*self.failed}))
        wishes = [link for link in wishes if link.server in self._admitting]
        unlinked, all_linked = {link.ends for link in wishes}, asyncio.Event()

        async def log_in(client: str) -> None:
            own = [link for link in wishes if link.client == client]
            servers = [self._plan.node(name) for name in dict.fromkeys(link.server for link in own)]
            stream = self._cluster.agent(client).stream(trial.try_logins, own, servers, self._key, self._patience)
            async with contextlib.aclosing(stream):
                async for result in stream:
                    if result.link in own:
                        self.results.append(result)
                        if not result.problem:
                            unlinked.discard(result.link.ends)
                    if self._hurry and not unlinked:
                        all_linked.set()

        trying = asyncio.ensure_future(on_each({link.client for link in wishes}, log_in))
        enough = asyncio.ensure_future(all_linked.wait())
        try:
            await asyncio.wait([trying, enough], return_when=asyncio.FIRST_COMPLETED)
            if trying.done():
                self.failed |= {node: error for node, error in trying.result().items() if error}
        finally:
            await cancel([trying, enough])

    async def _admit(self, node: str) -> None:
        try:
            stream = self._cluster.agent(node).stream(trial.admit, self._plan.node(node))
            await anext(await self._streams.enter_async_context(contextlib.aclosing(stream)))
            self._admitting.add(node)
        except RankdeckError as error:
            self.failed[node] = error


async def _revoke(cluster: Cluster, nodes: Iterable[TunnelNode]) -> None:
    """Remove the login keys now, so that they are gone before the command ends."""
    keys = {node.name: node.public_key for node in nodes}
    await on_each(keys, lambda node: cluster.agent(node).call(key_lines.revoke, keys[node]))


@contextlib.asynccontextmanager
async def keys_in_place(cluster: Cluster, plan: TunnelPlan | None) -> AsyncIterator[None]:
    """Write every node's line before the relays start, as sshd blocks an address whose logins it had to refuse."""
    servers = plan.servers if plan else []
    try:
        await gather_or_cancel(cluster.agent(node.name).call(key_lines.allow, node) for node in servers)
        yield
    except BaseException:
        await uninterrupted(_revoke(cluster, servers))
        raise


@contextlib.asynccontextmanager
async def tunnel_up(cluster: Cluster, plan: TunnelPlan | None) -> AsyncIterator[None]:
    """Have the agents keep the tunnel up during the block, if there is one. A run's keepers hold their own."""
    if not plan:
        yield
        return
    key = secrets.token_hex(32)
    keyed = with_keys(plan, key)
    async with contextlib.AsyncExitStack() as streams:

        async def start(node: TunnelNode) -> None:
            stream = cluster.agent(node.name).stream(trial.hold, keyed, node.name, key)
            await anext(await streams.enter_async_context(contextlib.aclosing(stream)))

        async with keys_in_place(cluster, keyed):
            await gather_or_cancel(map(start, keyed.nodes))
        yield
        await _revoke(cluster, keyed.nodes)
