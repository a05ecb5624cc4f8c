"""From config and facts to ranks, GPUs and commands."""

from dataclasses import replace
from pathlib import Path

import pytest

from rankdeck.runner.agent.base import codec
from rankdeck.runner.agent.model.layout import base_environment, place
from rankdeck.runner.agent.model.readings import Driver, Gpu, Machine, Python, Sample
from rankdeck.runner.config import parse_config
from rankdeck.runner.errors import UsageError
from rankdeck.runner.nodes.snapshot import NodeState
from rankdeck.runner.runs.spec import build_spec, secret_values, with_routes


def state(name, gpus=0, machine=None, rdma=False):
    machine = machine or name
    facts = Machine(name, "u", "/h", "/w", machine, "6", "x86_64", False, 4, Driver(), rdma)
    sample = Sample(tuple(Gpu(index, f"GPU-{machine}{index}", "card") for index in range(gpus)))
    return NodeState(name, True, machine=facts, python=Python("/v/bin/python", "conda"), sample=sample)


def spec(nodes, *states, job=""):
    config = parse_config(f'{nodes}\n[jobs.t]\ncommand = "t.py {{{{master_addr}}}}"\n{job}', Path("/p/cluster.toml"))
    return build_spec(config, config.job(), states, "id", 0)


def shares(built):
    return [(node.nproc, node.gpus) for node in built.nodes]


def test_a_rank_for_each_gpu_named_by_uuid_or_one_without_any():
    built = spec("[nodes.a]\n[nodes.b]\ngpus = [1]\n[nodes.c]", state("a", 2), state("b", 2), state("c"))
    assert shares(built) == [(2, ("GPU-a0", "GPU-a1")), (1, ("GPU-b1",)), (1, None)]


def test_nodes_on_one_machine_get_separate_gpus_or_all_use_the_cpu():
    nodes = "[nodes.a]\n[nodes.b]"
    assert shares(spec(nodes, state("a", 2, "m"), state("b", 2, "m"))) == [(1, ("GPU-m0",)), (1, ("GPU-m1",))]
    assert shares(spec(nodes, state("a", 1, "m"), state("b", 1, "m"))) == [(1, ()), (1, ())]


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(UsageError, match=r"nodes\.a\.gpus` names GPU 3"):
        spec("[nodes.a]\ngpus = [3]", state("a", 1))


def test_survivors_are_renumbered_and_the_first_of_them_is_the_master():
    built = spec("[nodes.a]\n[nodes.b]\nnproc = 2\n[nodes.c]", state("a"), state("b"), state("c"))
    built = with_routes(built, {"a": ("fd00::1", "eth0"), "b": ("fd00::2", "eth1"), "c": ("fd00::3", "wlan0")})
    placement = place(built, "c", ["b", "c"], attempt=3, port=29501)
    assert (placement.node_rank, placement.ranks, placement.world_size) == (1, (2,), 3)
    assert placement.command == ("t.py", "fd00::2") and "--master-addr=[fd00::2]" in placement.argv
    assert placement.env["TORCHELASTIC_RESTART_COUNT"] == "2"
    assert (placement.env["GLOO_SOCKET_IFNAME"], placement.env["NCCL_SOCKET_IFNAME"]) == ("wlan0", "=wlan0")


def test_a_spec_holds_no_secret():
    text = '[nodes.a]\nenv = { db_password = "hush1", OPEN = "x" }\n[jobs.t]\ncommand = "t"\npass_env = ["P", "UNSET"]'
    config = parse_config(text, Path("/p/cluster.toml"))
    assert b"hush" not in codec.dumps(build_spec(config, config.job(), [state("a")], "id", 0))
    assert "hush" not in repr(config)
    assert secret_values(config.nodes["a"], config.job(), {"P": "hush2"}) == {"db_password": "hush1", "P": "hush2"}


def test_ranks_get_their_gpus_by_number_unless_the_numbers_cannot_be_trusted():
    def visible(node, settings=""):
        return base_environment(spec(f"[nodes.a]\n{settings}", node).nodes[0])["CUDA_VISIBLE_DEVICES"]

    three = state("a", 3)
    jetson = replace(three, sample=Sample((Gpu(0, "a1b2c3d4-0000-5000-8000-000000000000", "Orin"),)))
    one_lost = replace(three, sample=Sample((Gpu(0, error="GPU is lost"), *three.gpus[1:])))
    assert (visible(three, "gpus = [2, 0]"), visible(jetson)) == ("2,0", "0")
    assert visible(one_lost, "gpus = [2]") == "GPU-a2"
    assert visible(three, 'gpus = [2]\nenv = { CUDA_DEVICE_ORDER = "FASTEST_FIRST" }') == "GPU-a2"


@pytest.mark.parametrize(
    ("rdma", "on_b", "expected"),
    [
        ((True, False), "", ["Socket", "Socket"]),
        ((True, True), 'container = "image"', ["Socket", "Socket"]),
        ((True, True), "", [None, None]),
        ((False, False), "", [None, None]),
        ((True, False), 'env = { NCCL_NET = "IB" }', [None, "IB"]),
    ],
)
def test_nccl_keeps_to_sockets_where_only_some_nodes_have_rdma(rdma, on_b, expected):
    built = spec(f"[nodes.a]\n[nodes.b]\n{on_b}", state("a", 1, rdma=rdma[0]), state("b", 1, rdma=rdma[1]))
    assert [base_environment(node).get("NCCL_NET") for node in built.nodes] == expected
