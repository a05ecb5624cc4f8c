"""What `net` and the screen show of the network: all links, and one node's side of them."""

from collections.abc import Iterable, Sequence

from ..agent.network.facts import NetworkFacts, network_facts
from ..nodes.cluster import Cluster
from ..reporting import Report
from ..runs.merged import Run
from .check import map_network, usual_port, with_unreachable
from .report import NetworkReport
from .speed import SpeedReport, measure_speed

_CONNECTING_SECONDS = 3


async def check_all_links(
    cluster: Cluster, report: Report, measure: bool, nodes: Sequence[str] | None = None
) -> tuple[NetworkReport, SpeedReport | None]:
    """Test the links between `nodes`, or all, and with `measure` their speed. A down node's links stay untested.

    It waits for nodes that are named. Without `nodes`, one that is slow to connect counts as down.
    """
    await cluster.await_first_contact(nodes, _CONNECTING_SECONDS if nodes is None else None)
    names = list(cluster.nodes if nodes is None else nodes)
    online = [name for name in names if cluster.nodes[name].online]
    if not (measure and online):
        return await map_network(cluster, names), None
    speed = await measure_speed(cluster, online, report, usual_port(cluster.config))
    return with_unreachable(cluster, speed.network, names), speed


async def node_network(cluster: Cluster, node: str) -> NetworkFacts:
    """The node's interfaces, firewall and listening ports."""
    return await cluster.agent(node).call(network_facts)


def training_address(node: str, live_runs: Iterable[Run], tested: NetworkReport | None) -> str | None:
    """The address that `node` trains on now, else the one that the last test of the links chose."""
    if used := [seen.record.address for run in live_runs for seen in run.current if seen.via == node]:
        return used[0]
    return tested.routes[node][0] if tested and node in tested.routes else None
