import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.rank.balancer import Balancer
from rankdeck.runner.train import hardware
from rankdeck.runner.train.errors import UsageError
from rankdeck.runner.train.options import parse
from rankdeck.runner.train.task import Course


def settle(balancer, speeds, steps, costs=(1,) * 210, overheads=(0, 0, 0), per_pass=0):
    """Each rank's cost after some steps on simulated ranks."""
    for _ in range(steps):
        loads = [sum(costs[each] for each in part) for part in balancer.split(range(len(costs)), costs)]
        seconds = [per_pass + load / speed for load, speed in zip(loads, speeds, strict=True)]
        balancer.observe(loads, seconds, overheads)
    return loads


def test_shares_follow_speed_and_then_a_rank_that_throttles():
    balancer = Balancer(3, enabled=True)
    assert settle(balancer, (1, 0.6, 0.5), 3) == [100, 60, 50]
    assert settle(balancer, (1, 0.6, 0.15), 20) == pytest.approx([120, 72, 18], abs=2)
    assert settle(balancer, (1, 0.6, 0.5), 30) == pytest.approx([100, 60, 50], abs=2)


def test_fixed_costs_still_end_in_equal_times():
    speeds, overheads = (1, 0.6, 0.5), (10, 17, 40)
    loads = settle(Balancer(3, enabled=True), speeds, 40, overheads=overheads, per_pass=50)
    times = [50 + fixed + load / speed for fixed, load, speed in zip(overheads, loads, speeds, strict=True)]
    assert max(times) / min(times) < 1.04


def test_one_hiccup_moves_little():
    balancer = Balancer(3, enabled=True)
    settle(balancer, (1, 1, 1), 20)
    settle(balancer, (1, 1, 0.001), 1)
    assert settle(balancer, (1, 1, 1), 1)[2] >= 60


def test_noise_on_equal_ranks_seldom_moves_the_split():
    balancer, noise = Balancer(3, enabled=True), random.Random(0)
    splits = [settle(balancer, [noise.gauss(1, 0.1) for _ in range(3)], 1) for _ in range(100)]
    assert len(set(map(tuple, splits))) <= 6
    assert sum(map(max, splits[10:])) / 90 < 70 * 1.03


@pytest.mark.parametrize("seed", range(5))
def test_ranks_that_were_down_to_one_sample_get_their_share_back_despite_noise_and_fixed_costs(seed):
    balancer, noise, batch = Balancer(3, enabled=True), random.Random(seed), (1,) * 64
    assert settle(balancer, (0.001, 0.001, 1), 30, batch) == [1, 1, 62]
    for _ in range(200):
        loads = [len(part) for part in balancer.split(range(64), batch)]
        balancer.observe(loads, [(40 + load) * noise.gauss(1, 0.1) for load in loads], (0, 0, 0))
    assert max(loads) < 30


def test_text_is_balanced_by_tokens():
    costs = [10 + 37 * each % 400 for each in range(64)]
    loads = settle(Balancer(3, enabled=True), (1, 0.6, 0.5), 5, costs)
    assert [load / sum(costs) for load in loads] == pytest.approx([1 / 2.1, 0.6 / 2.1, 0.5 / 2.1], abs=0.01)


@given(
    st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=8),
    st.lists(st.integers(1, 3), min_size=1, max_size=40),
    st.booleans(),
)
def test_every_sample_goes_to_one_rank_and_no_rank_idles(speeds, costs, enabled):
    balancer = Balancer(len(speeds), enabled)
    settle(balancer, speeds, 4, costs, overheads=[0] * len(speeds))
    parts = balancer.split(range(len(costs)), costs)
    assert sorted(each for part in parts for each in part) == list(range(len(costs)))
    assert all(parts) or len(costs) < len(speeds)


@given(st.integers(1, 30), st.integers(1, 50))
def test_each_epoch_takes_every_sample_once_wherever_a_run_starts(count, size):
    options = parse(["--global-batch-size", str(size), "--epochs", "3"])
    course = Course(options, range(count))
    stream = [each for step in range(1, course.steps + 1) for each in course.batch(step)]
    assert all(sorted(stream[epoch * count :][:count]) == list(range(count)) for epoch in range(3))
    assert Course(options, range(count)).batch(course.steps) == stream[-size:]


def test_the_rate_warms_up_and_decays():
    course = Course(parse(["--lr", "1", "--warmup-steps", "2", "--max-steps", "6", "--schedule", "linear"]), [0])
    assert [course.learning_rate(step) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]


def test_backend_and_precision_suit_the_weakest_rank():
    new, old = hardware.Abilities(True, True, True), hardware.Abilities(True, True, False)
    cpu = hardware.Abilities(False, False, False)
    sets = ([new, new], [new, old], [new, cpu])
    assert [hardware.choose_precision("auto", ranks) for ranks in sets] == ["bf16", "fp16", "fp32"]
    assert [hardware.choose_backend("auto", ranks) for ranks in sets] == ["nccl", "nccl", "gloo"]
    with pytest.raises(UsageError, match="GPU of rank 1"):
        hardware.choose_precision("bf16", [new, old])
    with pytest.raises(UsageError, match="rank 1 lacks"):
        hardware.choose_backend("nccl", [new, cpu])


def test_a_small_card_starts_with_smaller_passes():
    free = [12_000, 3_000, 10, None]
    assert [hardware.first_pass_size(16, own, free) for own in free] == [16, 4, 1, 16]
