"""Gets as far as a run's spec: the nodes online, their Pythons found."""

import time
from collections.abc import Mapping, Sequence

from ..agent.spec import RunSpec
from ..config import Job
from ..errors import RankdeckError
from ..nodes.cluster import Cluster
from ..nodes.snapshot import Down
from ..tasks import gather_or_cancel
from .spec import build_spec, new_run_id


class NodesUnreachable(RankdeckError):
    """`advice` is the fix without what only the command line can do."""

    def __init__(self, down: Mapping[str, Down], others: Sequence[str]) -> None:
        self.advice = "\n".join(dict.fromkeys(why.fix for why in down.values() if why.fix))
        message = " ".join(f"{node} is unreachable: {why.message}" for node, why in down.items())
        without = f"To go without: --nodes {','.join(others)}" if others else ""
        super().__init__(message, f"{self.advice}\n{without}".strip())


async def job_spec(cluster: Cluster, job: Job, nodes: Sequence[str], args: Sequence[str] = ()) -> RunSpec:
    """The spec of a new run of `job` on `nodes`, without addresses yet. Raises if one is unreachable."""
    await cluster.await_first_contact(nodes)
    if down := {node: why for node in nodes if (why := cluster.nodes[node].down)}:
        raise NodesUnreachable(down, [node for node in nodes if node not in down])
    await gather_or_cancel(cluster.python(node) for node in nodes)
    now = time.time()
    return build_spec(cluster.config, job, [cluster.nodes[node] for node in nodes], new_run_id(now), now, args)
