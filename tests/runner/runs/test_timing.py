"""From the ranks' step times to the figures and the sentence."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.rank import reports
from rankdeck.runner.rank.reports import Setup, StepReporter, StepsEvent, StepTimes
from rankdeck.runner.runs.timing import StepHistory

NODES = ("desktop", "laptop", "attic")
DDP = ("workers", "fp16", "accumulation", "fewer-nodes")


def profile(ranks, network=0.0, steps=range(3, 23), samples=(1, 1, 1), **setup):
    """`ranks(step)` gives each rank's data, passes and other seconds. All wait for the last, then for the network."""
    history, world = StepHistory(), len(ranks(0))
    for rank in range(world):
        rows = []
        for step in steps:
            seconds, (data, passes, other) = max(map(sum, ranks(step))) + network, ranks(step)[rank]
            rows.append((step, samples[rank], seconds, data, passes, 0, max(0, seconds - data - passes - other), 0))
        history.add(rank, NODES[rank], StepsEvent(steps[-1], Setup(world, **{"fixes": DDP, "cores": 8} | setup), rows))
    return history.profile


def steady(*ranks):
    return lambda step: [(*rank, 0) for rank in ranks]


def test_the_last_rank_waits_only_for_the_network():
    found = profile(steady((0.01, 0.2), (0.01, 0.6)), network=0.05)
    fast, slow = ((each.data, each.compute, each.network, each.waiting, each.other) for each in found.timing.ranks)
    assert fast == pytest.approx((0.01, 0.2, 0.05, 0.4, 0)) and slow == pytest.approx((0.01, 0.6, 0.05, 0, 0))
    assert found.timing.laggard == (1, pytest.approx(0.4 / 0.66))


def test_ranks_that_take_turns_at_being_last_do_not_blame_the_network():
    found = profile(lambda step: [(0, 1 + step % 2, 0), (0, 2 - step % 2, 0)])
    assert found.timing.ranks[0].network == 0 and not found.timing.laggard
    assert found.advice.text.startswith("Ranks take turns") and found.advice.gain is None


def test_a_save_on_one_rank_is_left_out_and_a_loader_that_stalls_now_and_then_is_not():
    assert profile(lambda step: [(0, 1, 60 * (step == 9)), (0, 1, 0)]).timing.step_seconds == 1
    assert profile(lambda step: [(20 * (step % 10 == 0), 1, 0), (0, 1, 0)]).timing.ranks[0].data == 2


TRAINER = {"program": "transformers", "fixes": (*DDP, "balance"), "samples": (4, 4, 4)}


@pytest.mark.parametrize(
    ("ranks", "more", "bottleneck", "words", "gain"),
    [
        ([(0, 1), (0.02, 1.05)], {"network": 0.05}, "compute", "own work sets the pace", None),
        ([(0, 1), (3, 1)], {}, "data", "data on laptop takes 75% of each step; num_workers=4 should", 4),
        ([(0, 1), (3, 1)], {"cores": 2}, "data", "num_workers=2", 4 / 1.5),
        ([(1, 1), (1, 1)], {"loader_workers": 2}, "data", "and laptop takes 50% of each step; num_workers=5", 2),
        ([(0, 1), (3, 1)], {"loader_workers": 8}, "data", "takes 75% of each step.", None),
        ([(0, 1), (3, 1)], {"fixes": ()}, "data", "takes 75% of each step.", None),
        ([(0, 1), (0, 3)], TRAINER, "slow-rank", "wait 67% of each step for rank 1 on laptop; balance = true", 2),
        ([(0, 1), (0, 3)], {}, "slow-rank", "leaving laptop out should train 1.5x as fast, with another batch", 1.5),
        ([(0, 1), (0, 1.6)], {}, "slow-rank", "for rank 1 on laptop.", None),
        ([(0, 1), (0, 1)], {"network": 1}, "network", 'takes 50% of each step; compress = "fp16"', 4 / 3),
        ([(0, 1), (0, 1)], {"network": 1, "fixes": ("accumulation",)}, "network", "twice as many passes", 4 / 3),
        ([(0, 1.1), (0, 1.1), (0, 1)], {"network": 13.9}, "network", "attic alone", 5),
        ([(0, 1), (0, 1.1)], {"network": 8.9, "program": "built-in"}, "network", "train 5.0x as fast.", 5),
    ],
)  # fmt: skip
def test_the_sentence(ranks, more, bottleneck, words, gain):
    found = profile(steady(*ranks), **more)
    assert found.timing.bottleneck == bottleneck and words in found.advice.text
    assert found.advice.gain == (gain and pytest.approx(gain, abs=0.01))


def told(history, rank, steps, data=None, world=2):
    rows = [(step, 0, 1.0, data, None, 0.1, None, 0) for step in steps]
    history.add(rank, NODES[rank], StepsEvent(steps[-1], Setup(world, fixes=("workers",), cores=4), rows))
    return history.profile


def test_without_ddp_only_the_loader_is_known_and_nothing_until_all_ranks_have_told_of_the_same_steps():
    history = StepHistory()
    assert not told(history, 0, range(10, 20), 0.01) and not told(history, 1, range(10), 0.05)
    timing = told(history, 1, range(10, 20), 0.05).timing
    assert timing.bottleneck is None and timing.laggard is None
    assert [(each.data, each.compute, each.network, each.waiting, each.other) for each in timing.ranks] == [
        (0.01, None, None, None, None),
        (0.05, None, None, None, None),
    ]
    told(history, 0, range(20, 90), 0.01)
    assert told(history, 1, range(20, 90), 0.5).advice.gain == 2


SECONDS = st.sampled_from([-1, 0, 1e-6, 0.01, 1, 50, 1e18])
ROW = st.tuples(st.integers(-1, 9), SECONDS, *[st.none() | SECONDS] * 2, SECONDS, st.none() | SECONDS, SECONDS)


@given(st.lists(ROW, min_size=1, max_size=3), st.integers(-1, 3), st.sampled_from(["transformers", "built-in"]))
def test_no_figures_that_a_rank_could_send_make_the_reader_fail(rows, count, program):
    history, setup = StepHistory(), Setup(len(rows), program, (*DDP, "balance"), count, count)
    for rank, row in enumerate(rows):
        history.add(rank, NODES[rank], StepsEvent(5, setup, [(step, *row) for step in range(5)]))
    assert not history.profile or (history.profile.advice.gain or 2) > 1


def test_quick_steps_are_sampled_in_blocks_that_ranks_have_in_common(monkeypatch):
    def reported(seconds):
        sent, reporter = [], StepReporter(Setup(2))
        monkeypatch.setattr(reports, "send", lambda _, event: sent.extend(times.step for times in event.times))
        for step in range(1, 2000):
            reporter.add(StepTimes(step, 1, seconds, 0, seconds, 0, 0, 0))
        return set(sent)

    quick, slower = reported(0.007), reported(0.009)
    assert 100 < len(quick) < len(slower) < 300 and quick < slower
    assert len(reported(1)) > 1950
