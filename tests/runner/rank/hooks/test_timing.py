"""The stopwatch on unchanged loops, as two real ranks."""

import pytest

torch = pytest.importorskip("torch")

from rankdeck.runner.rank.hooks import timing  # noqa: E402
from tests.runner.rank.hooks import loops  # noqa: E402
from tests.runner.rank.hooks.hooked import run  # noqa: E402

# A sleep lasts at least as long as asked. How close the figures come is for the benchmark to say.
MOST = 0.7 * loops.DELAY


@pytest.mark.parametrize(
    ("where", "more", "bottleneck", "parts"),
    [
        ("loader", {}, "data", ("waiting", "data")),
        ("compute", {"reentrant": True}, "slow-rank", ("waiting", "compute")),
        ("compute", {"env": {"RANKDECK_COMPRESS": "powersgd"}}, "slow-rank", ("waiting", "compute")),
        ("link", {}, "network", ("network", "network")),
    ],
)
def test_a_delay_is_found_where_it_is(tmp_path, where, more, bottleneck, parts):
    progress = run(tmp_path, loops.slow_somewhere, where=where, **more).progress
    found = progress.profile.timing
    assert (progress.known_step, found.bottleneck) == (12, bottleneck)
    assert all(getattr(rank, part) > MOST for rank, part in zip(found.ranks, parts, strict=True)), found


@pytest.mark.parametrize(("width", "is_offered"), [(8, False), (256, True)])
def test_compression_is_not_offered_for_a_tiny_gradient(tmp_path, width, is_offered):
    assert ("fp16" in run(tmp_path, loops.open_fixes, width=width).results[0]) == is_offered


def test_fsdp_gets_its_loader_timed_and_a_dash_for_the_rest(tmp_path):
    found = run(tmp_path, loops.sharded).progress.profile.timing
    assert found.bottleneck == "data" and found.ranks[1].data > MOST
    assert {(rank.compute, rank.network, rank.waiting, rank.other) for rank in found.ranks} == {(None,) * 4}


def test_no_result_changes_and_training_outlasts_a_failure_of_the_hooks(tmp_path):
    plain = run(tmp_path, loops.demanding, hooks=False).results[0]
    timed = run(tmp_path, loops.demanding)
    assert torch.equal(timed.results[0], plain) and "rankdeck:" not in timed.log()
    assert timed.progress.known_step == 11 and timed.progress.profile.timing.ranks[0].compute
    broken = run(tmp_path, loops.demanding, broken=True)
    assert torch.equal(broken.results[0], plain) and broken.log().count("steps are no longer timed") == 1


@pytest.mark.parametrize(
    ("outside", "with_update"),
    [(False, False), (True, False), pytest.param(False, True, marks=pytest.mark.slow)],
    ids=["DDP(compile)", "compile(DDP)", "compile(optimizer)"],
)
def test_the_same_graphs_are_compiled(tmp_path, outside, with_update):
    weights, graphs = run(tmp_path, loops.compiled, hooks=False, outside=outside, with_update=with_update).results[0]
    timed = run(tmp_path, loops.compiled, outside=outside, with_update=with_update)
    assert torch.equal(timed.results[0][0], weights) and timed.results[0][1] == graphs
    assert with_update or timed.progress.profile.timing.ranks[0].compute


@pytest.mark.slow
@pytest.mark.parametrize(("function", "mode"), [(loops.compiled_backward, "fp16"), (loops.python_reducer, "powersgd")])
def test_no_hook_ends_up_in_a_compiled_backward_pass(tmp_path, function, mode):
    plain = run(tmp_path, function, hooks=False).results
    assert run(tmp_path, function, env={"RANKDECK_COMPRESS": mode}).results == plain


class QueuedEvent:
    """Stands in for a CUDA event. The test says how far the GPU has got, and each mark takes it 2 ms."""

    recorded = passed = 0

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        self.place = QueuedEvent.recorded = QueuedEvent.recorded + 1

    def query(self):
        return self.place <= QueuedEvent.passed

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return 2.0 * (later.place - self.place)


def test_on_a_gpu_marks_are_read_only_once_they_have_passed_and_none_is_made_in_a_graph(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", QueuedEvent)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    watch = timing.Stopwatch()
    watch.running, watch._timer = True, timing.CudaTimer("cuda")

    def step(number):
        with watch.during(timing.WAITING):
            pass
        watch._end_step(number)

    for number in range(1, 6):
        step(number)
    assert watch.running and watch.newest is None
    QueuedEvent.passed = QueuedEvent.recorded
    step(6)
    assert (watch.newest.step, watch.newest.seconds, watch.newest.waiting) == (5, 0.006, 0.002)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    before = QueuedEvent.recorded
    step(7)
    assert watch.running and QueuedEvent.recorded == before
