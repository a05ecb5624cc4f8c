"""Finds an address for each node that all of its peers can reach."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from ..tasks import cancel
from .addresses import Candidate, candidates, carries_ssh
from .links import LinkSurvey, PairLink
from .probing import Probing

_HEAD_START = 0.2
_DEAD_AFTER = 0.3
_MOST_CANDIDATES = 6
Tried = Mapping[tuple[str, str], tuple[PairLink, ...]]


def choose(options: Mapping[str, Sequence[Candidate]], tried: Tried) -> dict[str, Candidate]:
    """Choose each node's address: the first of its `options` that most peers reach, in one IP family if possible."""

    def merit(node: str, candidate: Candidate) -> tuple[float, bool]:
        links = tried.get((node, candidate.ip), ())
        share = sum(link.connects + link.carries for link in links) / (2 * len(links) or 1)
        return share, share > 0 and candidate.ip == candidate.gloo_ip

    def best(family: int | None) -> dict[str, Candidate]:
        return {
            node: max(fitting, key=lambda candidate: merit(node, candidate))
            for node, found in options.items()
            if (fitting := [candidate for candidate in found if family in (None, candidate.family)])
        }

    def worth(plan: dict[str, Candidate]) -> tuple[float, int, int]:
        merits = [merit(node, candidate) for node, candidate in plan.items()]
        position = sum(options[node].index(candidate) for node, candidate in plan.items())
        return sum(share for share, _ in merits), sum(first for _, first in merits), -position

    mixed = best(None)
    return max((plan for plan in (best(4), best(6)) if len(plan) == len(mixed)), key=worth, default=mixed)


async def survey(probing: Probing, *, hurry: bool, callers: Mapping[str, Sequence[str]] | None = None) -> LinkSurvey:
    """Dial each node from its `callers`, or from all others.

    The likeliest addresses get a head start, and on a healthy network no other is dialled. With `hurry`, those
    at which SSH reached the nodes win as soon as they work and the likeliest are slow to answer.
    """
    hosts = dict(probing.hosts)
    rank = {node: index for index, node in enumerate(hosts)}
    options = {node: candidates(host, list(hosts.values()))[:_MOST_CANDIDATES] for node, host in hosts.items()}
    tried: dict[tuple[str, str], tuple[PairLink, ...]] = {}
    tasks: list[asyncio.Task[None]] = []

    async def dial(addresses: list[tuple[str, str]]) -> None:
        wishes = [
            (source, node, ip)
            for node, ip in addresses
            for source in (hosts if callers is None else callers[node])
            if source != node
        ]
        found: dict[tuple[str, str], list[PairLink]] = {}
        for link in await probing.dial(sorted(wishes, key=lambda wish: rank[wish[0]])):
            found.setdefault((link.target, link.address), []).append(link)
        tried.update({key: tuple(links) for key, links in found.items()})

    def start(addresses: Iterable[tuple[str, str]]) -> None:
        tasks.append(asyncio.create_task(dial(list(dict.fromkeys(addresses)))))

    def needed(plan: Mapping[str, Candidate]) -> list[tuple[str, str]]:
        return [(node, ip) for node, candidate in plan.items() for ip in (candidate.ip, candidate.gloo_ip)]

    def works(plan: Mapping[str, Candidate]) -> bool:
        return all(key in tried and all(link.carries for link in tried[key]) for key in needed(plan))

    async def wait(timeout: float | None, until: str = asyncio.ALL_COMPLETED) -> None:
        if pending := {task for task in tasks if not task.done()}:
            await asyncio.wait(pending, timeout=timeout, return_when=until)

    likeliest = choose(options, {})
    reached = {
        node: next((each for each in options[node] if carries_ssh(each, hosts[node], hosts.values())), candidate)
        for node, candidate in likeliest.items()
    }
    try:
        start(needed(likeliest))
        await wait(_HEAD_START * (1 + len(hosts) // 8))
        if not works(likeliest):
            # In a call of their own, which no dead address can hold up.
            start(needed(reached) if reached != likeliest else ())
            dialled = {*needed(likeliest), *needed(reached)}
            every = [key for node, found in options.items() for each in found for key in needed({node: each})]
            start(key for key in every if key not in dialled)
            await wait(_DEAD_AFTER)
        while not (works(likeliest) or (hurry and works(reached)) or all(task.done() for task in tasks)):
            await wait(None, asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task.done():
                task.result()
    finally:
        await cancel(tasks)
    await probing.confirm({node for (node, _), links in tried.items() if not all(link.ok for link in links)})
    left = probing.hosts
    tried = {key: tuple(link for link in links if link.source in left) for key, links in tried.items()}
    return LinkSurvey(dict(left), probing.listening, choose({node: options[node] for node in left}, tried), tried)
