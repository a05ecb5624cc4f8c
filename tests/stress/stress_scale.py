"""Large clusters, bad links, bad disks, and ten times the usual amounts."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import time

import psutil
import pytest

from rankdeck.runner.config import load_config
from rankdeck.runner.nodes.cluster import Cluster
from tests.end_to_end.project import DDP, Project, order, processes, ranks
from tests.lab import wait_until

pytestmark = pytest.mark.timeout(1200)


def test_16_ranks_over_8_hosts_with_two_operators(make_lab):
    lab = make_lab(8)
    project = Project(lab, DDP, {host.name: {"nproc": 2} for host in lab.hosts})
    project.start()
    assert "world 16" in project.log(lab["n8"])
    restarts = [lab.rankdeck_process("restart") for _ in range(2)]
    assert sorted(process.wait(600) for process in restarts) == [0, 1]
    project.await_training(2)
    stops = [lab.rankdeck_process("stop") for _ in range(2)]
    assert [process.wait(120) for process in stops] == [0, 0]
    project.await_nothing_left()
    assert [(run["state"], run["attempt"], run["findings"]) for run in project.runs()] == [("stopped", 2, [])]


async def test_64_hosts_with_a_third_flapping(make_lab):
    lab, chance = make_lab(64), random.Random(1)
    project = Project(lab)
    flapping, steady = lab.hosts[:21], [host.name for host in lab.hosts[21:]]

    def all_online():
        return all(node.online for node in cluster.nodes.values())

    with lab.as_operator():
        async with Cluster(load_config(project.folder)) as cluster:
            assert await cluster.until(all_online, 120)
            descriptors, tasks = psutil.Process().num_fds(), len(asyncio.all_tasks())
            for _ in range(6):
                for host in flapping:
                    chance.choice([host.cut, host.mend])()
                assert not await cluster.until(lambda: not all(cluster.nodes[name].online for name in steady), 12)
            for host in flapping:
                host.mend()
            await asyncio.sleep(15)
            assert await cluster.until(all_online, 120)
            assert psutil.Process().num_fds() <= descriptors + 2
            assert len(asyncio.all_tasks()) <= tasks + len(lab.hosts)


def delay(lab, host, milliseconds):
    """Put a delaying wire between a host and the switch; this works without netem."""
    script = f"""
        for tap in near far; do ip tuntap add $tap mode tap; ip link set $tap up; done
        ip link add detour type bridge; ip link set detour up
        ip link set {host.port} master detour; ip link set near master detour; ip link set far master br0
        vde_switch --daemon --hub --tap near --sock {lab.folder}/hub
        until [ -S {lab.folder}/hub/ctl ]; do sleep 0.05; done
        wirefilter -v {lab.folder}/hub:tap://far -d {milliseconds}
    """
    return lab.switch_process("unshare", "--pid", "--fork", "--kill-child", "sh", "-ec", script)


@pytest.mark.skipif(not shutil.which("wirefilter"), reason="needs vde-switch and vde-wirefilter")
def test_a_run_is_not_disturbed_by_2_percent_loss_and_100_ms_delay(lab):
    wire = delay(lab, lab["n2"], 50)
    try:
        wait_until(lambda: "time=1" in lab["n1"].root("ping", "-c1", "-W1", lab["n2"].address, check=False).stdout)
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; numgen random mod 50 0 drop; }};"
            for hook in ("input", "output")
        )
        lab["n2"].firewall(f"table inet f {{ {' '.join(chains)} }}")
        project = Project(lab, DDP, node_timeout=15)
        project.start()
        time.sleep(60)
        lab.rankdeck("restart", check=True)
        project.await_training(2)
        lab.rankdeck("stop", check=True)
        project.await_nothing_left()
        assert [(run["state"], run["attempt"], run["findings"]) for run in project.runs()] == [("stopped", 2, [])]
    finally:
        wire.kill()
        wire.wait()


@pytest.mark.parametrize("fault", ["read-only", "full"])
def test_a_home_that_cannot_be_written_is_named_and_leaves_nothing(lab, fault):
    project = Project(lab)
    if fault == "full":
        script = "cp -a /home/ops /tmp/was; mount -t tmpfs -o size=64k tmpfs /home/ops; cp -a /tmp/was/. /home/ops"
        lab["n2"].root("sh", "-c", f"{script}; cat /dev/zero > /home/ops/filler || true")
    else:
        lab["n2"].root("mount", "-o", "remount,ro,bind", "/home/ops")
    assert lab.rankdeck("status").returncode == 0
    result = lab.rankdeck("run")
    assert result.returncode == 1 and "n2" in result.stderr and "Traceback" not in result.stderr
    assert ("No space" if fault == "full" else "Read-only") in result.stderr
    project.await_nothing_left()
    assert not any(map(ranks, lab.hosts)) and project.runs() == []


def cost(lab, *command, agent_on=None):
    """The CPU seconds and peak MiB of one command on the operator's host, with those of one host's agent."""
    with open(os.devnull, "w") as nowhere:
        process = lab.rankdeck_process(*command, stdout=nowhere)
        watched, seconds, peaks, began = {psutil.Process(process.pid)}, {}, {}, time.monotonic()
        while process.poll() is None:
            if agent_on and len(watched) == 1:
                watched.update(processes(agent_on, "RANKDECK_LOADER"))
            for one in watched:
                with contextlib.suppress(psutil.Error):
                    seconds[one] = sum(one.cpu_times()[:2])
                    peaks[one] = max(peaks.get(one, 0), one.memory_info().rss / 2**20)
            time.sleep(0.02)
    assert process.wait() == 0 and len(watched) == 1 + bool(agent_on)
    cpu, peak = sum(seconds.values()), sum(peaks.values())
    print(f"{' '.join(command)}: {cpu:.2f} CPU s, {peak:.0f} MiB, {time.monotonic() - began:.1f} s in all")
    return cpu, peak


def test_ten_times_the_log_costs_ten_times_the_time_and_no_more_memory(lab):
    project, costs = Project(lab), []
    project.start()
    for lines in (30_000, 270_000):
        for host in lab.hosts:
            order(host, f"print('step 1 loss 2.345 of some ordinary length\\n' * {lines} + 'done {lines}')")
            project.await_log(host, f"done {lines}")
        costs.append(cost(lab, "logs"))
    assert costs[1][0] < 12 * costs[0][0] and costs[1][1] < 1.5 * costs[0][1]


def test_ten_times_the_past_runs_cost_at_most_ten_times_as_much(lab):
    project, costs = Project(lab), []
    run = project.start()
    lab.rankdeck("stop", check=True)
    project.await_nothing_left()
    for count in (200, 2000):
        for host in lab.hosts:
            record = project.record(host)
            for number in range(count):
                past = {**record, "run": f"2020-{number:06}", "created": number}
                host.write(
                    f".local/state/rankdeck/project/runs/{past['run']}.1.{host.name}/record.json", json.dumps(past)
                )
        costs.append(cost(lab, "runs"))
        assert len(project.runs()) == count + 1 and project.runs()[0]["id"] == run
    assert costs[1][0] < 12 * costs[0][0] and costs[1][1] < 10 * costs[0][1]


def test_ten_times_the_nodes_cost_at_most_ten_times_as_much(make_lab):
    lab, costs = make_lab(60), []
    for count in (6, 60):
        Project(lab, nodes={host.name: {} for host in lab.hosts[:count]})
        costs.append(cost(lab, "status"))
    assert costs[1][0] < 10 * costs[0][0] and costs[1][1] < 10 * costs[0][1]


def test_a_run_on_ten_times_the_nodes_starts_and_stops_at_most_at_ten_times_the_cost(make_lab):
    lab, costs = make_lab(40), []
    for count in (4, 40):
        project = Project(lab, "print('training: restarts 0,'); import signal; signal.pause()", launcher="env")
        project.config["nodes"] = {host.name: {} for host in lab.hosts[:count]}
        project.save()
        starting = cost(lab, "run", "--detach")
        project.await_training(run=project.runs()[0]["id"])
        costs.append([*starting, *cost(lab, "stop")])
        project.await_nothing_left()
    assert all(large < 10 * small for small, large in zip(*costs, strict=True))
    assert [(run["state"], run["findings"]) for run in project.runs()] == [("stopped", [])] * 2


def test_ten_times_the_files_cost_at_most_ten_times_as_much(make_lab):
    costs = []
    for count in (2_000, 20_000):
        lab = make_lab(1)
        node, names = lab["n1"], [f"part{number // 100}/{number}.txt" for number in range(count)]
        project = Project(lab, files={f"data/{name}": name * 50 for name in names})
        copying = cost(lab, "sync", agent_on=node)
        project.await_nothing_left()
        comparing = cost(lab, "sync", agent_on=node)
        project.await_nothing_left()
        node.run("cp", "-r", "rankdeck/project/data", "rankdeck/project/results")
        costs.append([*copying, *comparing, *cost(lab, "pull", agent_on=node)])
        assert len(list(project.folder.glob("pulled/n1/results/*/*"))) == count
    assert all(large < 12 * small for small, large in zip(*costs, strict=True))
