"""Holds a listener open on each node while the others dial it."""

import asyncio
import contextlib
import secrets
from collections.abc import Collection, Iterable, Sequence

from ..agent.base.clock import in_time
from ..agent.network import dial, listener
from ..agent.network.facts import NetworkFacts
from ..errors import RankdeckError
from ..nodes.cluster import Cluster
from ..tasks import on_each
from .addresses import Host, plain_ip
from .links import PairLink

_SILENCE_SECONDS = 30.0
Wish = tuple[str, str, str]
"""A source node, a target node and the target's address."""


def describe_host(cluster: Cluster, node: str, facts: NetworkFacts) -> Host:
    machine, settings = cluster.machine(node), cluster.config.nodes[node]
    reached_at = plain_ip(cluster.link(node).address)
    if settings.local and settings.host:
        name = settings.host.rpartition("@")[2]
        reached_at = plain_ip(name) or plain_ip(name.rpartition(":")[0])
    return Host(
        name=node,
        identity=machine.identity,
        facts=facts,
        reached_at=reached_at,
        address=settings.address,
        interface=settings.interface,
        wsl=machine.wsl,
        has_gpu=bool(cluster.nodes[node].gpus),
    )


class Probing:
    """Has the nodes listen and dial each other.

    `async with` opens the listeners, and ends only when their ports are free again.

    The nodes in `rendezvous` also listen on `port`. A node that fails moves from `hosts` to `failed`.
    A call that has no answer after `patience` seconds counts as filtered.
    """

    def __init__(
        self,
        cluster: Cluster,
        nodes: Sequence[str],
        port: int | None = None,
        rendezvous: Collection[str] = (),
        patience: float = dial.PATIENCE,
    ) -> None:
        self._cluster, self._port, self._rendezvous = cluster, port, rendezvous
        self._patience = patience
        self._tokens = {node: secrets.token_hex(8) for node in nodes}
        self._streams = contextlib.AsyncExitStack()
        self.hosts: dict[str, Host] = {}
        self.listening: dict[str, listener.Listening] = {}
        self.failed: dict[str, RankdeckError] = {}

    async def __aenter__(self) -> "Probing":
        try:
            for node, host in (await on_each(self._tokens, self._open)).items():
                if isinstance(host, RankdeckError):
                    self.failed[node] = host
                else:
                    self.hosts[node] = host
        except BaseException:
            await self._streams.aclose()
            raise
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        async def release(node: str) -> None:
            await self._cluster.agent(node).call(listener.release, self._tokens[node])

        async with self._streams:
            if failure is None:
                await on_each([node for node in self.hosts if self.listening[node].rendezvous], release)

    async def _open(self, node: str) -> Host:
        agent = self._cluster.agent(node)
        stream = agent.stream(listener.listen, self._tokens[node], node in self._rendezvous, self._port)
        await self._streams.enter_async_context(contextlib.aclosing(stream))
        try:
            listening = await in_time(anext(stream), _SILENCE_SECONDS)
        except (asyncio.TimeoutError, StopAsyncIteration):
            raise RankdeckError(f"{node} did not open a port to be tested.") from None
        self.listening[node] = listening
        return describe_host(self._cluster, node, listening.facts)

    def target(self, node: str, ip: str) -> dial.DialTarget:
        return dial.DialTarget(ip, self.listening[node].ephemeral[0], self._tokens[node], large=True)

    async def dial(self, wishes: Collection[Wish]) -> list[PairLink]:
        by_source: dict[str, list[Wish]] = {}
        for wish in wishes:
            by_source.setdefault(wish[0], []).append(wish)
        links: list[PairLink] = []
        for node, result in (await on_each(by_source, lambda node: self._dial(node, by_source[node]))).items():
            if isinstance(result, RankdeckError):
                self._drop(node, result)
            else:
                links += result
        return links

    async def confirm(self, nodes: Iterable[str]) -> None:
        """Drop those of `nodes` that lost their listener, which looks like a firewall from outside."""

        async def ask(node: str) -> None:
            await self._cluster.agent(node).call(listener.confirm, self._tokens[node])

        for node, error in (await on_each(nodes, ask)).items():
            if error:
                self._drop(node, error)

    def _drop(self, node: str, error: RankdeckError) -> None:
        self.failed.setdefault(node, error)
        self.hosts.pop(node, None)

    async def _dial(self, source: str, wishes: list[Wish]) -> list[PairLink]:
        links, targets, dialled = [], [], []
        for _, node, ip in wishes:
            if source not in self.hosts or node not in self.hosts:
                continue
            if ip in self.hosts[source].owned and self.hosts[source].identity != self.hosts[node].identity:
                links.append(
                    PairLink(
                        source,
                        node,
                        ip,
                        dial.Probe("wrong host", self.listening[node].ephemeral[0], f"{source} has that address too"),
                    )
                )
                continue
            dialled.append((node, ip))
            listening = self.listening[node]
            others = filter(None, (listening.ephemeral[1], listening.rendezvous))
            targets += [self.target(node, ip), *(dial.DialTarget(ip, port, self._tokens[node]) for port in others)]
        answers = [probes async for probes in self._cluster.agent(source).stream(dial.dial, targets, self._patience)]
        if list(map(len, answers)) != [len(targets)]:
            raise RankdeckError(f"{source} did not report on its probes.")
        probes = iter(answers[0])
        for node, ip in dialled:
            high, low = next(probes), next(probes)
            rendezvous = next(probes) if self.listening[node].rendezvous else None
            links.append(PairLink(source, node, ip, high if low.outcome == "open" else low, rendezvous))
        return links

    async def throughput(self, link: PairLink, warm_up: float, seconds: float, enough: int | None = None) -> float:
        if link.target in self.failed:
            raise self.failed[link.target]
        target = self.target(link.target, link.address)
        _, rate = await self._cluster.agent(link.source).call(dial.measure, target, warm_up, seconds, enough)
        return rate
