"""NCCL through the tunnel's library and relays. SSH is left out, as it does not depend on the backend."""

import contextlib
import os
import random
import subprocess
import sys

from rankdeck.runner.agent.model.tunnel_plan import TunnelLink, TunnelNode, TunnelPlan, rank_environment
from rankdeck.runner.agent.tunnel.tunnel import Tunnel
from rankdeck.runner.network.collective import parse_output
from rankdeck.runner.rank.probes import all_reduce

from .gpu_jobs import TRAIN, configure


def test_a_job_trains_on_the_tunnels_addresses(cluster):
    configure(cluster, TRAIN)
    config = cluster.folder / "cluster.toml"
    config.write_text(f'tunnel = "always"\n{config.read_text()}')
    printed = cluster.rankdeck("run")
    assert f"rank 1 summed 3 on {cluster.backend}" in printed and "rank 1 has gradient 0.50" in printed
    assert cluster.newest_run()["transport"] == "ssh"


def test_an_all_reduce_crosses_two_relays(cluster):
    # Nodes of one machine would skip their relays, so the plan calls these two machines.
    port, size = random.randrange(10000, 22000), 32 << 20
    nodes = [TunnelNode(name, name, f"127.63.0.{rank + 1}", port + rank) for rank, name in enumerate("ab")]
    plan = TunnelPlan(tuple(nodes), (TunnelLink("a", "b"),))
    world = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": nodes[0].address, "MASTER_PORT": str(port + 2)}
    argv = [sys.executable, "-m", all_reduce.__name__, cluster.backend, "90", str(size)]
    with contextlib.ExitStack() as running:
        ranks = []
        for rank, node in enumerate(nodes):
            running.enter_context(contextlib.closing(Tunnel(plan, node.name, "key"))).start()
            own = {"RANK": str(rank), "NCCL_HOSTID": node.name, **rank_environment(node.address)}
            ranks.append(subprocess.Popen(argv, env={**os.environ, **world, **own}, stdout=subprocess.PIPE))
        printed = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], printed
    assert size in [report.size for report in parse_output(printed[0])[0]]
