"""Connecting to nodes and reading them, GPUs through the real pynvml and a stand-in library."""

import json
from pathlib import Path

import pytest

from rankdeck.runner.agent.loader import MARKER
from rankdeck.runner.agent.machine import commands
from rankdeck.runner.config import parse_config
from rankdeck.runner.nodes.cluster import Cluster
from tests.lab import wait_until


def cluster_of(lab, extra=""):
    text = "".join(f"[nodes.{host.name}]\n" for host in lab.hosts) + extra
    return Cluster(parse_config(text, Path("/project/cluster.toml")))


async def test_each_field_of_a_gpu_is_read_or_unknown_by_itself(make_lab):
    lab = make_lab(5)
    for host, profile in zip(lab.hosts, ["desktop", "laptop", "wsl2", "failing-driver"], strict=False):
        host.gpus(profile)
    lab["n1"].gpu_state(compute=[(0, 1, 1 << 30)])
    lab["n3"].gpu_state(compute=[(0, 1, 1 << 30)])
    with lab.as_operator():
        async with cluster_of(lab) as cluster:
            assert await cluster.until(
                lambda: all(n.sample and n.sample.net_up is not None for n in cluster.nodes.values()), 60
            )
            desktop, laptop, wsl2, failing, plain = cluster.nodes.values()
            lab["n1"].gpu_state(lost=[0])
            assert await cluster.until(lambda: cluster.nodes["n1"].gpus[0].error, 60)
            assert cluster.nodes["n1"].gpus[0].temperature is None
    (gpu,) = desktop.gpus
    assert "5070 Ti" in gpu.name and gpu.capability == (12, 0) and gpu.uuid.startswith("GPU-")
    assert None not in (gpu.utilization, gpu.memory_used, gpu.temperature, gpu.power, gpu.power_limit)
    assert [(process.pid, process.memory, process.user) for process in gpu.processes] == [(1, 1 << 30, "root")]
    assert laptop.gpus[0].power_limit and "heat" in laptop.gpus[0].throttle_reasons
    (gpu,) = wsl2.gpus
    assert (gpu.name, gpu.utilization, gpu.processes[0].memory) == (None, None, None) and gpu.memory_total
    assert failing.gpus == () and "mismatch" in failing.machine.driver.error
    assert plain.online and plain.gpus == () and plain.machine.driver.error is None
    assert 0 < plain.sample.memory_used < plain.sample.memory_total and plain.sample.cpu is not None


async def test_a_dead_node_delays_no_other_and_comes_back_by_itself(lab):
    lab["n1"].cut()
    with lab.as_operator():
        async with cluster_of(lab) as cluster:
            await cluster.await_first_contact(["n2", "n3"])
            assert [node.online for node in cluster.nodes.values()] == [False, True, True]
            lab["n1"].mend()
            assert await cluster.until(lambda: cluster.nodes["n1"].online, 60)
            lab["n2"].halt()
            assert await cluster.until(lambda: cluster.nodes["n2"].down, 60)
            assert cluster.nodes["n2"].sample, "its last reading stays"
            lab["n2"].boot()
            assert await cluster.until(lambda: cluster.nodes["n2"].online, 60)
    for host in lab.hosts:
        wait_until(lambda host=host: not host.processes(), what="the agent to end with its connection")


async def test_a_command_ends_with_its_stream(make_lab):
    lab = make_lab(1)
    with lab.as_operator():
        async with cluster_of(lab) as cluster:
            await cluster.await_first_contact()
            stream = cluster.agent("n1").stream(commands.run, ["sh", "-c", "(sleep 600 &); sleep 600 & echo up; wait"])
            assert (await anext(stream)).data == b"up\n"
            await stream.aclose()
            wait_until(lambda: "sleep" not in [process.info["name"] for process in lab["n1"].processes()])


def test_status_works_through_odd_shells_and_says_why_a_node_is_down(make_lab):
    lab = make_lab(6)
    lab["n1"].login_shell("/usr/bin/fish")
    lab["n2"].login_shell("/usr/bin/tcsh")
    lab["n3"].write(".bashrc", r"printf 'Welcome \377\033[2J with no newline'; echo oops >&2")
    lab["n4"].root("mount", "-o", "remount,ro,bind", "/home/ops")
    lab["n5"].root("sh", "-c", "for python in /usr/bin/python3.*; do mount --bind /dev/null $python; done")
    lab["n6"].write(".ssh/authorized_keys", "")
    nodes = "".join(f"[nodes.{host.name}]\n" for host in lab.hosts)
    lab.project({"cluster.toml": nodes + '[nodes.shut]\nhost = "n1:9"\n[nodes.nameless]\n'})
    result = lab.rankdeck("status", "--json")
    errors = [node["error"] and node["error"].partition(":")[0] for node in json.loads(result.stdout)["nodes"]]
    assert errors == [None, None, None, None, "no Python", "login", "refused", "name"]
    assert result.returncode == 1


@pytest.mark.parametrize("babble", ["yes", f"echo; echo '{MARKER}{{\"ready\": true}}'; cat /dev/urandom"])
def test_a_node_that_babbles_is_only_down(make_lab, babble):
    lab = make_lab(2)
    lab["n1"].write(".bashrc", babble)
    lab.project({"cluster.toml": "[nodes.n1]\n[nodes.n2]\n"})
    result = lab.rankdeck("status")
    assert [line.split()[1] for line in result.stdout.splitlines()[1:]] == ["down:", "online"]
    assert "Traceback" not in result.stderr and "\x1b" not in result.stdout + result.stderr
