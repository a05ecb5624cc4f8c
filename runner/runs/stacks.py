"""Every rank's Python stack, with equal ones grouped."""

from dataclasses import dataclass

from ..agent.keeper import client
from ..errors import RankdeckError
from ..nodes.cluster import Cluster
from ..tasks import on_each
from .merged import Run, in_full


@dataclass(frozen=True)
class StackGroup:
    """`ranks` are pairs of rank and node. `stack` is the main thread's, outermost call first, or why there is none."""

    ranks: tuple[tuple[int, str], ...]
    stack: str


async def stacks(cluster: Cluster, run: Run) -> list[StackGroup]:
    """The smallest group comes first, as the odd one out is the one to look at."""
    run = await in_full(cluster, run)
    keepers_in_sight = {seen.record.node: seen for seen in run.current if seen.live}

    async def ask(node: str) -> list[tuple[int, str]]:
        seen = keepers_in_sight[node]
        return await cluster.agent(seen.via).call(client.stacks, cluster.config.name, seen.record.folder)

    if not keepers_in_sight or not run.ranks:
        raise RankdeckError(
            f"{run.job} ({run.id}) has no rank at work; its state is {run.state}.", "Read `rankdeck logs` instead."
        )
    answers = await on_each(keepers_in_sight, ask)
    found = {rank: stack for answer in answers.values() if isinstance(answer, list) for rank, stack in answer}
    groups: dict[str, list[tuple[int, str]]] = {}
    for view in run.ranks:
        groups.setdefault(found.get(view.rank, "(its node does not answer)"), []).append((view.rank, view.node))
    return sorted((StackGroup(tuple(ranks), stack) for stack, ranks in groups.items()), key=lambda g: len(g.ranks))
