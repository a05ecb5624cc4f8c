import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.errors import UsageError
from rankdeck.runner.network.speed import turns
from rankdeck.tui.cli.net import parse_count
from tests.runner.network.network_lab import RESET, configure, shut, shut_port


def test_the_matrix_and_a_local_node(make_lab):
    lab = make_lab(2)
    configure(lab, '[nodes.op]\nlocal = true\nhost = "ops@10.77.0.2:22"\n')
    shut(lab["n2"], RESET)
    result = lab.rankdeck("net")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.returncode == 1 and ["op", "10.77.0.2", "eth0", "cable,", "10", "Gbit/s"] in rows
    assert ["FROM", "\\", "TO", "n1", "n2", "op"] in rows and ["n1", "refused", "open"] in [row[:3] for row in rows]
    assert "4 of 6 links work" in result.stdout and "ephemeral-ports-blocked on n2" in result.stdout
    assert lab.rankdeck("net", "--nodes", "n1,op").returncode == 0


def test_json_lists_the_links_of_an_unreachable_node_as_not_ok(lab):
    configure(lab, n3='host = "ops@10.77.0.13:2"')
    result = lab.rankdeck("net", "--json")
    shown = json.loads(result.stdout)
    assert result.returncode == 1
    assert [(found["id"], found["node"]) for found in shown["findings"]] == [("node-unreachable", "n3")]
    assert [(link["from"], link["to"]) for link in shown["links"]] == list(
        itertools.permutations(["n1", "n2", "n3"], 2)
    )
    for link in shown["links"]:
        tested = "n3" not in (link["from"], link["to"])
        assert (link["ok"], link["rtt_ms"] is not None, link["bytes_per_second"]) == (tested, tested, None)
    assert shown["nodes"][2] == {"name": "n3", "address": None, "interface": None}


@pytest.mark.slow
def test_speed_measures_tcp_and_a_real_all_reduce(make_lab):
    lab = make_lab(2)
    configure(lab)
    result = lab.rankdeck("net", "--json", "--model-size", "25M", timeout=280)
    shown = json.loads(result.stdout)
    assert result.returncode == 0 and all(link["bytes_per_second"] > 0 for link in shown["links"])
    assert (shown["all_reduce"]["backend"], shown["all_reduce"]["ranks"]) == ("gloo", 2)
    largest = shown["all_reduce"]["sizes"][-1]
    assert shown["sync"] == [{"parameters": 25_000_000, "seconds": pytest.approx(1e8 / largest["bus_bandwidth"])}]


@pytest.mark.slow
def test_speed_without_torch_goes_by_tcp_and_says_so(make_lab):
    lab = make_lab(2)
    configure(lab, n2='python = "/usr/bin/python3"')
    lab["n2"].rate("50mbit")
    result = lab.rankdeck("net", "--speed")
    assert result.returncode == 0 and "going by TCP alone" in result.stdout
    assert "There is no torch on n2" in result.stdout and "slow-link" in result.stdout


@pytest.mark.slow
def test_speed_falls_back_to_gloo_where_nccl_fails(make_lab):
    lab = make_lab(2)
    configure(lab)
    for host in lab.hosts:
        host.gpus("desktop")
    result = lab.rankdeck("net", "--speed", timeout=280)
    assert result.returncode == 1 and "All-reduce on gloo, 2 ranks" in result.stdout
    assert "on nccl failed, but works on gloo" in result.stdout


@pytest.mark.slow
def test_a_running_job_is_probed_around_but_not_measured_over(make_lab):
    lab = make_lab(2)
    configure(lab, '[jobs.wait]\ncommand = "sleep 600"\nlauncher = "env"\nport = 12345\n')
    shut_port(lab["n1"], 29500)
    lab.rankdeck("run", "--detach", check=True)
    assert json.loads(lab.rankdeck("net", "--json", check=True).stdout)["findings"] == []
    refused = lab.rankdeck("net", "--speed")
    assert refused.returncode == 1 and "A run is at work on n1 and n2" in refused.stderr


@pytest.mark.parametrize(
    ("text", "count"), [("25M", 25e6), ("1.5b", 1.5e9), ("300,000", 3e5), ("7e9", 7e9), (" 125 k", 125e3)]
)
def test_model_sizes(text, count):
    assert parse_count(text) == count


@given(st.text() | st.sampled_from(["0", "-1", "nan", "inf", "1,5B", "4GB", "9" * 400]))
def test_a_model_size_is_a_count_or_a_clear_error(text):
    try:
        assert 1 <= parse_count(text) < float("inf") and text != "1,5B"
    except UsageError as error:
        assert "--model-size" in error.message


@given(st.integers(1, 20))
def test_every_pair_is_measured_once_and_no_node_twice_at_a_time(count):
    nodes = [f"n{number}" for number in range(count)]
    schedule = list(turns(nodes))
    assert sorted(pair for pairs in schedule for pair in pairs) == sorted(itertools.permutations(nodes, 2))
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in schedule)
