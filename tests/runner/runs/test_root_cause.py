"""Picking the one root cause from what the keepers recorded."""

from rankdeck.runner.agent.base.clock import RunClock
from rankdeck.runner.agent.model.record import Attempt, Incident, Rank, Record
from rankdeck.runner.runs.root_cause import attempt_findings, run_findings

NODES = ("a", "b", "c")
PEER_GONE = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:1"


def raised(node, time, message):
    rank = NODES.index(node)
    return Incident("exception", node, 1, time, f"rank {rank} raised {message}", rank, message, fatal=True)


def lost(node, time, *witnesses):
    return Incident("lost", node, 1, time, f"{node} did not answer", fatal=True, witnesses=witnesses)


def blamed(*incidents, ranks=()):
    record = Record(
        "r", 1, "a", "j", 0, NODES, ("x",), incidents=incidents, attempts=(Attempt(1, NODES, 0, ranks=ranks),)
    )
    return [(finding.id, finding.node) for finding in attempt_findings(1, [record])]


def test_a_rank_that_only_lost_its_peer_is_a_consequence_even_if_it_spoke_first():
    found = blamed(raised("a", 1, PEER_GONE), raised("c", 2, "torch.OutOfMemoryError: CUDA out of memory. Tried to"))
    assert [*found[:2], found[-1]] == [("rank-failed", "c"), ("cuda-oom", "c"), ("peer-lost", None)]


def test_of_two_real_errors_the_earlier_comes_first():
    assert blamed(raised("a", 2, "KeyError: 1"), raised("b", 1, "KeyError: 2"))[0] == ("rank-failed", "b")


def test_in_a_split_the_side_with_the_quorum_is_believed():
    reports = [lost("b", 1, "a"), lost("c", 1, "a"), lost("a", 2, "b", "c"), lost("a", 3, "c", "b")]
    assert blamed(*reports) == [("node-lost", "a")]


def keeper(node, phase, **fields):
    return Record(
        "r", 1, node, "j", 0, NODES, ("x",), phase=phase, launched=True, attempts=(Attempt(1, NODES, 0),), **fields
    )


def test_a_cut_off_node_is_not_believed_while_the_others_have_yet_to_notice():
    cut_off = keeper("a", "ended", incidents=(lost("b", 1, "a"), lost("c", 1, "a")))
    healthy = [keeper("b", "running"), keeper("c", "running")]
    records = [cut_off, *healthy]
    assert run_findings("running", {1: attempt_findings(1, records)}, records, healthy) == []


def test_a_cut_off_node_is_not_believed_once_the_others_have_ended():
    cut_off = keeper("a", "cut-off", alerts=(lost("b", 1, "a"), lost("c", 1, "a")))
    records = [cut_off, keeper("b", "ended", outcome="failed"), keeper("c", "ended")]
    assert [finding.node for finding in run_findings("stopping", {}, records, [cut_off])] == ["c"]


def test_a_nap_long_before_does_not_take_the_blame_for_a_later_loss():
    nap = Incident("slept", "a", 1, 100, "a was asleep for 6 s")
    assert blamed(nap, lost("b", 20000, "a", "c")) == [("node-lost", "b")]


def test_a_rank_that_finished_early_is_the_cause_of_the_others_errors():
    assert blamed(raised("b", 5, PEER_GONE), ranks=(Rank(0, "exited", 1, 0, 4.9),))[0] == ("rank-failed", "a")


def test_the_runs_clock_puts_an_effect_after_its_cause_whatever_the_dates():
    ahead, behind = RunClock(2e9), RunClock(1e9)
    cause = ahead.now()
    behind.catch_up(cause)
    ahead.catch_up(1e9)
    assert behind.now() >= cause and ahead.now() >= cause
