"""Gets as far as a run's spec: the nodes online, their Pythons found."""

import time
from collections.abc import Sequence

from ..agent.spec import RunSpec
from ..config import Job
from ..errors import RankdeckError
from ..nodes.cluster import Cluster
from ..tasks import together
from .spec import build_spec, new_run_id


async def job_spec(cluster: Cluster, job: Job, nodes: Sequence[str], args: Sequence[str] = ()) -> RunSpec:
    """The spec of a new run of `job` on `nodes`, without addresses yet. Raises if one is unreachable."""
    await cluster.settle(nodes)
    if down := [state for state in map(cluster.nodes.__getitem__, nodes) if state.down]:
        others = ",".join(node for node in nodes if cluster.nodes[node].online)
        raise RankdeckError(
            " ".join(f"{state.name} is unreachable: {state.down.message}" for state in down if state.down),
            "\n".join(
                [
                    *{state.down.fix for state in down if state.down},
                    f"To go without: --nodes {others}" * bool(others),
                ]
            ),
        )
    await together(cluster.python(node) for node in nodes)
    now = time.time()
    return build_spec(
        cluster.config, job, [cluster.nodes[node] for node in nodes], new_run_id(now), now, args
    )
