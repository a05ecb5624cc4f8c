import asyncio
import itertools

import pytest

from rankdeck.runner.jobs.launch import start
from rankdeck.runner.network import port_monitor
from rankdeck.runner.network.port_monitor import PortMonitor, rotate
from rankdeck.runner.tasks import cancel
from tests.runner.network.network_lab import RESET, configure, connected, shut

JOB = '[jobs.wait]\ncommand = "sleep 600"\nlauncher = "env"\nnodes = ["n1", "n2"]\n'


@pytest.fixture(autouse=True)
def _no_delay(monkeypatch):
    monkeypatch.setattr(port_monitor, "FIRST_DELAY", 0)


async def shows(monitor, **words):
    def seen():
        return {node: status and status.word for node in words for status in [monitor.status(node)]}

    for _ in range(1200):
        if seen() == words:
            return
        await asyncio.sleep(0.05)
    assert seen() == words


async def test_a_firewall_shows_on_its_own_node_for_as_long_as_it_stands(lab):
    async with connected(lab) as cluster:
        monitor = PortMonitor(cluster, interval=0.1)
        assert monitor.status("n1") is None
        task = asyncio.create_task(monitor.run())
        await shows(monitor, n1="open", n2="open", n3="open")
        shut(lab["n2"], RESET)
        await shows(monitor, n1="open", n2="refused", n3="open")
        assert not monitor.status("n2").ok and "firewall" in monitor.status("n2").detail
        lab["n2"].firewall("")
        await shows(monitor, n1="open", n2="open", n3="open")
        await cancel([task])


async def test_training_nodes_report_their_keepers_and_are_not_probed(make_lab):
    lab = make_lab(4)
    async with connected(lab, configure(lab, JOB)) as cluster:
        await start(cluster, cluster.config.job(), lambda _: None)
        monitor = PortMonitor(cluster, interval=0.1)
        task = asyncio.create_task(monitor.run())
        await shows(monitor, n1="linked", n2="linked", n3="open", n4="open")
        assert set(monitor.report.routes) == {"n3", "n4"}
        await cancel([task])


@pytest.mark.slow
async def test_keepers_that_stop_hearing_each_other_show_it(lab):
    async with connected(lab, configure(lab, JOB)) as cluster:
        await start(cluster, cluster.config.job(), lambda _: None)
        monitor = PortMonitor(cluster)
        task = asyncio.create_task(monitor.run())
        await shows(monitor, n1="linked", n2="linked")
        lab["n2"].firewall("table ip t { chain c { type filter hook input priority 0; ip saddr 10.77.0.11 drop; }; }")
        await shows(monitor, n2="hears 0/1")
        await cancel([task])


@pytest.mark.parametrize("count", [9, 10, 64])
def test_a_large_cluster_covers_every_pair_in_turns_of_linear_size(count):
    nodes = [f"n{number}" for number in range(count)]
    rounds = [rotate(nodes, turn) for turn in range(count // 3 + 1)]
    assert {len(set(callers)) for each in rounds for callers in each.values()} == {3}
    pairs = {(caller, node) for each in rounds for node, callers in each.items() for caller in callers}
    assert pairs == set(itertools.permutations(nodes, 2))
