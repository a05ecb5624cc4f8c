"""Tests the network between nodes, and chooses the address that each one trains on."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence

from ..agent.base.clock import in_time
from ..agent.machine import windows
from ..agent.network import dial
from ..agent.network.facts import tailscale_relays
from ..config import Config
from ..errors import RankdeckError
from ..findings import by_urgency
from ..nodes.cluster import Cluster
from ..runs.merged import runs
from ..tasks import gather_or_cancel, on_each
from .containers import check_containers, configured_containers
from .links import LinkSurvey, PairLink
from .probing import Probing
from .report import NetworkReport, lost
from .rules import paths, tunnel_offer
from .rules.judge import judge, port_in_use
from .survey import survey

LOOPBACK = ("127.0.0.1", "lo")
_SHORT_PATIENCE = 1.1
"""Seconds: just enough for Linux to resend a lost first packet."""
_NOT_CURED = ("port-in-use", "master-addr-wrong", "ifname-not-found")
_WINDOWS_SECONDS = 5.0
_SAMPLE_BYTES = 4 << 20
_SAMPLE_SECONDS = 0.3
_SAMPLES_AT_ONCE = 4


def training_nodes(cluster: Cluster) -> set[str]:
    return {seen.via for run in runs(cluster) for seen in run.reports if seen.live}


async def check_network(
    cluster: Cluster,
    nodes: Sequence[str],
    port: int | None,
    *,
    thorough: bool,
    restarting: bool = False,
    sample_speed: bool = True,
    launcher: str = "torchrun",
) -> NetworkReport:
    """Find the way that ranks on `nodes` would talk: directly or, as cluster.toml's `tunnel` allows, through SSH.

    The arguments are those of `check_direct`.
    """
    setting, kept = cluster.config.tunnel, []
    # A launch that may fall back on the tunnel should not wait long for a firewall's silence.
    patience = _SHORT_PATIENCE if setting in ("auto", "always") and not thorough else dial.PATIENCE
    if setting != "always":
        direct = await check_direct(
            cluster, nodes, port, thorough=thorough, restarting=restarting, sample_speed=sample_speed, patience=patience
        )
        if setting != "auto" and launcher != "mpirun":
            return dataclasses.replace(direct, findings=tunnel_offer.offered(cluster.config, direct.findings))
        if setting != "auto" or not any(map(tunnel_offer.is_cured, direct.findings)):
            return direct
        if launcher == "mpirun":
            return dataclasses.replace(direct, findings=[tunnel_offer.no_mpirun(), *direct.findings])
        kept = [found for found in direct.findings if found.id in _NOT_CURED]
    # Imported late, with the cryptography that it needs: most launches never get here.
    from .tunnel import check_tunnel

    report = await check_tunnel(cluster, nodes, patience, hurry=not thorough)
    kept += [tunnel_offer.no_mpirun()] if launcher == "mpirun" else []
    return dataclasses.replace(report, findings=by_urgency([*kept, *report.findings]))


async def check_direct(
    cluster: Cluster,
    nodes: Sequence[str],
    port: int | None,
    *,
    thorough: bool,
    restarting: bool = False,
    sample_speed: bool = True,
    callers: Mapping[str, Sequence[str]] | None = None,
    patience: float = dial.PATIENCE,
) -> NetworkReport:
    """Test the direct links between `nodes`, which are in rank order. No port is held when this returns.

    `port` is the job's fixed one.
    `thorough` tests the rendezvous port of every node that is not training, looks for relays and, with
    `sample_speed` and no run in the way, sends a short burst around the ring. `callers` limits who dials each node.
    """
    states = cluster.nodes
    first_of: dict[str, str] = {}
    for node in nodes:
        machine = states[node].machine
        first_of.setdefault(machine.identity if machine else node, node)
    if len(first_of) <= 1:
        return await _one_machine(cluster, nodes, None if restarting else port)
    training = training_nodes(cluster).intersection(nodes) if thorough else set()
    rendezvous = [node for node in first_of.values() if thorough and node not in training]
    rendezvous += nodes[:1] if not thorough or (port and not restarting) else []
    async with Probing(cluster, nodes, port, rendezvous, patience) as probing:
        seen = await survey(probing, hurry=not thorough, callers=callers)
        idle = thorough and sample_speed and not training
        sampled = await _sample_ring(probing, seen) if idle else []
    findings = [lost(node, error) for node, error in probing.failed.items()]
    if not restarting and nodes[0] in seen.hosts:
        findings += port_in_use(nodes[0], seen.listening[nodes[0]])
    findings += judge(seen, port, await _ask_windows(cluster, seen), thorough)
    if thorough:
        relayed = list(paths.relayed(seen, await _ask_tailscale(cluster, seen)))
        findings += relayed or paths.slow_links(seen, sampled)
    chosen = seen.chosen
    routes = {node: (chosen[node].ip, chosen[node].interface.name) if node in chosen else LOOPBACK for node in nodes}
    links = _all_pairs(routes, seen.links)
    return NetworkReport(routes, links, by_urgency(findings), {node: chosen[node].medium for node in chosen}, seen)


def usual_port(config: Config) -> int | None:
    """The fixed port, where all jobs have the same."""
    ports = {job.port for job in config.jobs.values()}
    return ports.pop() if len(ports) == 1 else None


async def map_network(cluster: Cluster, nodes: Sequence[str]) -> NetworkReport:
    """What `net` shows: all links of `nodes`, which may be down or training. It sends no bulk data."""
    online = [node for node in nodes if cluster.nodes[node].online]
    port, running = usual_port(cluster.config), bool(training_nodes(cluster))
    contained = configured_containers(cluster, online)
    report = await check_network(cluster, online, port, thorough=True, restarting=running, sample_speed=False)
    return with_unreachable(cluster, await check_containers(cluster, report, contained), nodes)


def with_unreachable(cluster: Cluster, report: NetworkReport, nodes: Sequence[str]) -> NetworkReport:
    """Add the `nodes` that were down to `report`, each with untested links and a finding."""
    routes = {node: report.routes.get(node, LOOPBACK) for node in nodes}
    states = [cluster.nodes[node] for node in nodes if node not in report.routes]
    down = [lost(state.name, state.down) for state in states if state.down]
    links = _all_pairs(routes, report.links)
    return dataclasses.replace(report, routes=routes, links=links, findings=[*down, *report.findings])


def _all_pairs(routes: Mapping[str, tuple[str, str]], tested: Sequence[PairLink]) -> list[PairLink]:
    known = {(link.source, link.target): link for link in tested}
    return [known.get((a, b)) or PairLink(a, b, routes[b][0]) for a in routes for b in routes if a != b]


async def _one_machine(cluster: Cluster, nodes: Sequence[str], port: int | None) -> NetworkReport:
    findings = []
    if port and nodes:
        async with Probing(cluster, nodes[:1], port, nodes[:1]) as probing:
            findings += [lost(node, error) for node, error in probing.failed.items()]
            findings += [found for node in probing.hosts for found in port_in_use(node, probing.listening[node])]
    links = [PairLink(a, b, LOOPBACK[0], local=True) for a in nodes for b in nodes if a != b]
    return NetworkReport(dict.fromkeys(nodes, LOOPBACK), links, findings, dict.fromkeys(nodes, "loopback"))


async def _sample_ring(probing: Probing, seen: LinkSurvey) -> list[PairLink]:
    """Measure a rough rate from each node to the next. That finds a slow link, and which end is at fault."""
    order = list(seen.chosen)
    ring = set(zip(order, order[1:] + order[:1], strict=True))
    turns = asyncio.Semaphore(_SAMPLES_AT_ONCE)

    async def sample(link: PairLink) -> list[PairLink]:
        best = 0.0
        async with turns:
            # A busy processor can spoil one sample, but hardly three.
            for _ in range(3):
                try:
                    best = max(best, await probing.throughput(link, 0.05, _SAMPLE_SECONDS, _SAMPLE_BYTES))
                except RankdeckError:
                    return []
                if best >= paths.SLOW_BYTES_PER_SECOND:
                    break
        return [dataclasses.replace(link, bytes_per_second=best)]

    links = [link for link in seen.links if link.carries and (link.source, link.target) in ring]
    return [link for found in await gather_or_cancel(map(sample, links)) for link in found]


async def _ask_windows(cluster: Cluster, seen: LinkSurvey) -> dict[str, windows.WindowsFacts]:
    async def ask(node: str) -> windows.WindowsFacts:
        agent = cluster.agent(node)
        try:
            return await in_time(agent.call(windows.windows_facts), _WINDOWS_SECONDS)
        except asyncio.TimeoutError:
            return windows.WindowsFacts(networking_mode=await agent.call(windows.networking_mode))

    suspects = [
        node for node, host in seen.hosts.items() if host.wsl and not all(link.ok for link in seen.inbound(node))
    ]
    return {
        node: facts for node, facts in (await on_each(suspects, ask)).items() if not isinstance(facts, RankdeckError)
    }


async def _ask_tailscale(cluster: Cluster, seen: LinkSurvey) -> dict[str, dict[str, str]]:
    async def ask(node: str) -> dict[str, str] | None:
        if await cluster.agent(node).call(tailscale_relays):
            # New connections start on a relay while Tailscale looks for a direct path.
            await asyncio.sleep(1.5)
            return await cluster.agent(node).call(tailscale_relays)
        return None

    users = [node for node, chosen in seen.chosen.items() if chosen.interface.name.startswith("tailscale")]
    return {node: relays for node, relays in (await on_each(users, ask)).items() if isinstance(relays, dict)}
