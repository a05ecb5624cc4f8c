"""Who gets a GPU."""

import pytest

from rankdeck.runner.agent.model.readings import Gpu, GpuProcess
from rankdeck.runner.agent.queue.leases import BEHIND, Dealer, Lease

GIB = 1 << 30
OURS, THEIRS = GpuProcess(1, 5 * GIB, run="old"), GpuProcess(2, 9 * GIB, command="ollama")


def gpu(*processes, used=None, index=0, **more):
    used = sum(process.memory for process in processes) if used is None else used * GIB
    return Gpu(index, f"GPU-{index}", memory_used=used, memory_total=16 * GIB, processes=processes, **more)


def lease(run, gibibytes=None, index=0):
    return Lease(run, (f"GPU-{index}",), gibibytes and gibibytes * GIB)


@pytest.mark.parametrize(
    ("held", "state", "declared", "answer"),
    [
        ([], gpu(used=1), None, 0),
        ([], gpu(used=1), 16, 0),
        ([], gpu(THEIRS), None, "GPU 0 of a is filled by ollama (pid 2)"),
        ([], gpu(used=14), None, "GPU 0 of a is filled by another program"),
        ([], gpu(THEIRS), 6, 0),
        ([], gpu(THEIRS), 8, "GPU 0 of a is filled by ollama (pid 2)"),
        ([], gpu(error="lost"), None, "GPU 0 of a does not answer"),
        ([lease("old")], gpu(), 1, "GPU 0 of a is held by old"),
        ([lease("old", 6)], gpu(OURS), None, "GPU 0 of a is held by old"),
        ([lease("old", 6)], gpu(OURS), 10, 0),
        ([lease("old", 6)], gpu(), 11, "GPU 0 of a is held by old"),
        ([lease("old", 6)], gpu(OURS, THEIRS), 2, "GPU 0 of a is held by old"),
        ([lease("old", 6)], gpu(used=6), 10, 0),
    ],
)
def test_a_gpu_is_free_or_says_why_not(held, state, declared, answer):
    assert Dealer(held, [state]).deal([lease("new", declared)], "a") == answer


def test_a_small_run_does_not_overtake_a_large_one():
    dealer = Dealer([lease("old", 6)], [gpu(OURS), gpu(index=1)])
    assert dealer.deal([lease("large", 12)], "a") == "GPU 0 of a is held by old"
    assert dealer.deal([lease("small", 2)], "a") == BEHIND
    assert dealer.deal([lease("any", 2), lease("any", 2, index=1)], "a") == 1


def test_a_node_without_a_gpu_is_one_slot_whatever_runs_declare():
    dealer = Dealer([], [])
    assert [dealer.deal([Lease(run, ("slot 0",), GIB)], "a") for run in "ab"] == [0, BEHIND]
