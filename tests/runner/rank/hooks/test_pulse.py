"""What a rank says of its collectives, from the real torch.distributed."""

import pytest
import torch
import torch.distributed as dist

from rankdeck.runner.rank.hooks import pulse
from tests.lab import wait_until


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_collectives_are_counted_and_gloo_does_not_spin(group):
    before, _, spins = pulse._collectives()
    dist.all_reduce(torch.ones(1))
    assert (pulse._collectives()[0], spins) == (before + 1, False)


def test_nccl_is_recognised_where_the_script_named_no_backend(group):
    """This torch has no NCCL, so its tables get what `init_process_group()` writes there on a GPU."""
    world = dist.distributed_c10d._world
    world.pg_map[group] = (dist.Backend.UNDEFINED, world.pg_map[group][1])
    world.pg_backend_config[group] = "cuda:nccl"
    assert "nccl" not in dist.get_backend() and pulse._collectives()[2]


def test_a_group_beside_the_default_one_counts_too(group):
    """As the built-in trainer has it: Gloo by default, and NCCL for the gradients."""
    gradients = dist.new_group()
    dist.distributed_c10d._world.pg_backend_config[gradients] = "cuda:nccl"
    before = pulse._collectives()[0]
    dist.all_reduce(torch.ones(1), group=gradients)
    assert pulse._collectives() == (before + 1, before + 1, True)


def test_the_flight_recorder_is_read_as_torch_writes_it(group, monkeypatch):
    """Gloo's recorder is the same code as NCCL's."""
    calls = torch._C._distributed_c10d
    monkeypatch.setattr(calls, "_dump_nccl_trace_json", calls._dump_fr_trace_json, raising=False)
    dist.all_reduce(torch.ones(1))
    wait_until(lambda: not pulse._nccl_is_unfinished(), what="the all-reduce to be recorded as complete")


def test_a_missing_private_call_is_told_once(group, monkeypatch, capfd):
    monkeypatch.delattr(dist.ProcessGroup, "_get_sequence_number_for_group")
    counter = pulse._PrivateCall(pulse._collectives, "less is checked")
    assert [counter.ask("unknown") for _ in range(8)] == ["unknown"] * 8
    (line,) = capfd.readouterr().err.splitlines()
    assert "less is checked" in line and "_get_sequence_number_for_group" in line
