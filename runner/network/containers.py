"""Repeats the test of the links from inside the nodes' containers, which is where ranks will be."""

import asyncio
import contextlib
import dataclasses
import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..agent.base import codec
from ..agent.base.clock import in_time
from ..agent.machine import as_rank, containers
from ..agent.model.spec import NodeSpec
from ..agent.network import dial
from ..errors import RankdeckError
from ..findings import Finding, by_urgency
from ..nodes.cluster import Cluster
from ..nodes.link import NodeDown
from ..rank.probes import network_probe
from ..tasks import gather_or_cancel, on_each
from .links import PairLink
from .probing import Probing
from .report import NetworkReport, lost
from .rules import containers as rules

_START_SECONDS = 180.0


@dataclass(frozen=True)
class _Inside:
    """What `network_probe` reports. `port` is None where the container lacks the node's address."""

    port: int | None
    probes: list[dial.Probe]


def configured_containers(cluster: Cluster, nodes: Iterable[str]) -> list[NodeSpec]:
    """The containers that any job would start on `nodes`, which are online."""
    config, found = cluster.config, []
    for node in (config.nodes[name] for name in nodes):
        images = [job.container or node.container for job in config.jobs.values() if node.name in job.nodes]
        bare = NodeSpec(node.name, node.python or "python3", cluster.machine(node.name).workdir)
        found += [dataclasses.replace(bare, container=image) for image in images or [node.container] if image]
    return found


async def check_containers(cluster: Cluster, network: NetworkReport, nodes: Iterable[NodeSpec]) -> NetworkReport:
    """Test the links again from inside the containers of `nodes`.

    Returns `network` with the failing links marked, and a finding for each container that has one.
    """
    distinct = {(node.name, node.container): node for node in nodes if node.container and node.name in network.media}
    if not distinct:
        return network
    async with Probing(cluster, list(network.media)) as probing, contextlib.AsyncExitStack() as running:
        test = _Test(cluster, network, probing, running)
        await gather_or_cancel(map(test.dial_out, distinct.values()))
        errors = await on_each(probing.hosts, test.dial_in)
        await probing.confirm({link.target for _, link in test.failing})
    failing = [(node, link) for node, link in test.failing if link.target in probing.hosts]
    findings = [*test.findings, *(lost(node, error) for node, error in {**errors, **probing.failed}.items() if error)]
    for node in distinct.values():
        if own := [link for owner, link in failing if owner is node]:
            findings.append(rules.apart(node, own))
    worse = {(link.source, link.target): link for _, link in failing}
    return dataclasses.replace(
        network,
        links=[worse.get((link.source, link.target), link) for link in network.links],
        findings=by_urgency([*network.findings, *findings]),
        inside=not findings,
    )


class _Test:
    """Each container dials the hosts, its own too, and is then dialled by them. Links that fail anyway are left out."""

    def __init__(
        self, cluster: Cluster, network: NetworkReport, probing: Probing, running: contextlib.AsyncExitStack
    ) -> None:
        self._cluster, self._probing, self._running = cluster, probing, running
        self._addresses = {node: address for node, (address, _) in network.routes.items()}
        self._skipped = {(link.source, link.target) for link in network.links if not (link.connects or link.local)}
        if network.tunnel:
            # The tunnel starts on the node, so a container needs only to share the node's loopback interface.
            self._addresses = dict.fromkeys(network.routes, "127.0.0.1")
            self._skipped = {(link.source, link.target) for link in network.links}
        self._listening: list[tuple[NodeSpec, dial.DialTarget]] = []
        self.failing: list[tuple[NodeSpec, PairLink]] = []
        self.findings: list[Finding] = []

    async def dial_out(self, node: NodeSpec) -> None:
        assert node.container
        name, token = node.name, secrets.token_hex(8)
        peers = [peer for peer in self._probing.hosts if (name, peer) not in self._skipped]
        targets = {peer: self._probing.target(peer, self._addresses[peer]) for peer in peers}
        try:
            if obstacle := await self._cluster.agent(name).call(containers.obstacle, node.container):
                self.findings.append(rules.obstructed(node, obstacle))
                return
            inside = await in_time(self._start(node, token, targets), _START_SECONDS)
        except asyncio.TimeoutError:
            reason = f"It had not started after {_START_SECONDS:.0f} s."
            self.findings.append(
                rules.failed(node, reason, "Try `rankdeck exec --container -- true`, and restart the engine.")
            )
            return
        except NodeDown as error:
            self.findings.append(lost(name, error))
            return
        except RankdeckError as error:
            self.findings.append(rules.failed(node, error.message, error.fix))
            return
        for peer, probe in zip(peers, inside.probes, strict=False):
            self._note(node, name, peer, probe)
        if inside.port:
            self._listening.append((node, dial.DialTarget(self._addresses[name], inside.port, token)))
            return
        for caller in self._probing.hosts:
            self._note(node, caller, name, dial.Probe("no route", 0, "the container does not have that address"))

    async def _start(self, node: NodeSpec, token: str, targets: Mapping[str, dial.DialTarget]) -> _Inside:
        listed = json.dumps([(target.ip, target.port, target.token) for target in targets.values()])
        argv = [node.python, "-m", network_probe.__name__, self._addresses[node.name], token, listed]
        stream = self._cluster.agent(node.name).stream(as_rank.run, node, argv, "/", node.env, {})
        await self._running.enter_async_context(contextlib.aclosing(stream))
        said = b""
        async for output in stream:
            said = (said + output.data)[-(1 << 16) :]
            if answers := codec.reports(_Inside, said, network_probe.MARKER):
                return answers[0]
        last_words = said.decode(errors="replace").strip()[-500:]
        raise RankdeckError(f"Its Python did not run the probe. {last_words}", "The image needs Python 3.10+.")

    async def dial_in(self, caller: str) -> None:
        called = [(node, target) for node, target in self._listening if (caller, node.name) not in self._skipped]
        async for probes in self._cluster.agent(caller).stream(dial.dial, [target for _, target in called]):
            for (node, _), probe in zip(called, probes, strict=False):
                self._note(node, caller, node.name, probe)

    def _note(self, node: NodeSpec, source: str, target: str, probe: dial.Probe) -> None:
        if probe.outcome != "open" and (source, target) not in self._skipped:
            self.failing.append((node, PairLink(source, target, self._addresses[target], probe)))
