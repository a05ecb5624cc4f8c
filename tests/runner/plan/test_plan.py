import dataclasses
import itertools
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rankdeck.runner.agent.base import codec
from rankdeck.runner.plan.measure import parse_timing
from rankdeck.runner.plan.model import ModeCost, Model, NodeTiming, Wire, recommend, verdict
from rankdeck.runner.rank.balancer import Pace, split
from tests.runner.network.network_lab import configure

TRAINER = """[jobs.train]
command = "-m rankdeck.runner.train --width 4 --max-steps 50{}"
env.OMP_NUM_THREADS = "1"
"""
GIGABIT, SLOW = 118e6, 2e6


def timing(seconds_per_sample, gradient=20e6, **more):
    modes = {
        "full": ModeCost(gradient, 1, 0, False),
        "fp16": ModeCost(gradient / 2, 1, 0.01, False),
        "diloco": ModeCost(gradient / 25, 1 / 25, 0, False),
    }
    ranks = (Pace(seconds_per_sample, 0),)
    return dataclasses.replace(
        NodeTiming(1, 120, 100, 8, 0.5, int(gradient), "auto", True, modes, "cuda", "nccl", ranks), **more
    )


def advise(timings, **rates):
    """Each link runs at the lower of its ends' `rates`."""
    pairs = itertools.permutations(timings, 2)
    model = Model(timings, {(a, b): Wire(min(rates.get(a, GIGABIT), rates.get(b, GIGABIT))) for a, b in pairs})
    sets = model.useful_sets()
    best = recommend(sets)
    return model, best, verdict(best, sets, list(timings))


def test_unequal_nodes_on_a_good_link_all_help():
    _, best, words = advise({"desktop": timing(0.1), "laptop": timing(0.2), "attic": timing(0.2)})
    assert (best.samples, best.sync) == ({"desktop": 60, "laptop": 30, "attic": 30}, "full")
    assert best.step_seconds == pytest.approx(6 + 20e6 * 4 / 3 / GIGABIT, rel=0.01)
    assert words == "Use all 3 nodes: 1.9x as fast as desktop alone."


def test_a_node_on_a_slow_link_is_left_out():
    model, best, words = advise({"desktop": timing(0.05), "laptop": timing(0.05), "attic": timing(0.05)}, laptop=SLOW)
    assert best.nodes == ("desktop", "attic") and words.startswith("Leave laptop out")
    assert model.predict(["desktop", "laptop"]).sync == "fp16"


def test_one_machine_is_faster_unless_the_sync_changes():
    model, best, words = advise({"a": timing(0.03), "b": timing(0.02), "c": timing(0.03)}, a=SLOW * 3, c=SLOW * 2)
    assert (best.nodes, best.sync, best.waiting) == (("b",), "none", 0) and words.startswith("One machine is faster")
    assert [each.sync for each in model.compressed(best)] == ["diloco"]


def test_a_measured_all_reduce_corrects_the_rate_of_tcp():
    timings = {name: timing(0.01, sync="full") for name in "abc"}
    wires = dict.fromkeys(itertools.permutations(timings, 2), Wire(GIGABIT))
    for model in (Model(timings, wires, bus_bandwidth=40e6), Model(timings, bus_bandwidth=40e6)):
        assert model.predict(["a", "b"]).step_seconds == pytest.approx(0.6 + 0.5)


def test_without_balance_the_slowest_node_sets_the_pace():
    _, best, _ = advise({"a": timing(0.1, balance=False), "b": timing(0.3, balance=False)})
    assert best.nodes == ("a",)


def test_sets_with_more_ranks_than_samples_are_not_offered():
    _, best, words = advise({name: timing(1, global_batch_size=2) for name in "abc"})
    assert len(best.nodes) == 2 and "cannot run on all nodes" in words


def test_the_odd_node_among_many_is_found():
    _, best, _ = advise({f"n{number}": timing(0.2) for number in range(13)}, n7=SLOW)
    assert len(best.nodes) == 12 and "n7" not in best.nodes


@given(st.lists(st.builds(Pace, st.floats(0.001, 1), st.floats(0, 1)), min_size=1, max_size=3), st.integers(3, 12))
def test_the_balanced_split_is_the_best_of_all(ranks, total):
    def finish(counts):
        return max(rank.fixed_seconds + n * rank.seconds_per_sample for rank, n in zip(ranks, counts, strict=True))

    every = [counts for counts in itertools.product(range(1, total + 1), repeat=len(ranks)) if sum(counts) == total]
    assert tuple(split(total, ranks, balance=True)) in every and tuple(split(total, ranks, balance=False)) in every
    assert finish(split(total, ranks, balance=True)) == pytest.approx(min(map(finish, every)))


@example(b"timing {", 1.0)
@given(st.binary(), st.floats(1e-6, 100))
def test_the_report_is_found_amid_any_output(noise, seconds):
    assert parse_timing(noise + b"timing " + codec.dumps(timing(seconds)) + b"\n" + noise) == timing(seconds)
    assert parse_timing(noise) is parse_timing(b"timing {" + noise) is None


@pytest.mark.parametrize(
    "broken", [timing(0), timing(1, ranks=()), timing(1, format=2), timing(1, global_batch_size=0)]
)
def test_a_report_that_predicts_nothing_is_refused(broken):
    assert parse_timing(b"timing " + codec.dumps(broken)) is None


def test_a_users_own_script_is_not_run(make_lab):
    lab = make_lab(1)
    configure(lab, '[jobs.own]\ncommand = "train.py"\n', {"train.py": ""})
    result = lab.rankdeck("plan")
    assert result.returncode == 2 and "needs the built-in trainer" in result.stderr


@pytest.mark.slow
def test_plan_times_real_nodes_and_writes_nothing(make_lab):
    lab = make_lab(2)
    configure(lab, TRAINER.format(""), n2="nproc = 2")
    lab["n2"].rate("2mbit")
    shown = json.loads(lab.rankdeck("plan", "--json", check=True, timeout=280).stdout)
    assert sorted(each["nodes"] for each in shown["sets"]) == [["n1"], ["n1", "n2"], ["n2"]]
    assert shown["verdict"].startswith("One machine is faster") and len(shown["best"]["nodes"]) == 1
    assert not [path for host in lab.hosts for path in host.home.glob("rankdeck/*/output")]


@pytest.mark.slow
def test_a_node_that_cannot_run_the_job_is_named_and_the_rest_planned(make_lab):
    lab = make_lab(2)
    configure(lab, TRAINER.format(""), n2='python = "/usr/bin/python3"')
    result = lab.rankdeck("plan", timeout=280)
    assert result.returncode == 1 and "rankdeck run train --nodes n1" in result.stdout
    assert "rank-failed on n2" in result.stdout and "torch" in result.stdout


def test_a_bad_flag_is_reported_in_the_trainers_words(make_lab):
    lab = make_lab(1)
    configure(lab, TRAINER.format(" --lr fast"))
    result = lab.rankdeck("plan")
    assert result.returncode == 1 and "runs on none of the nodes" in result.stderr and "--lr" in result.stderr
