"""What a rank says of its collectives, from the real torch.distributed."""

import pytest
import torch
import torch.distributed as dist

from rankdeck.runner.rank import pulse


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_collectives_are_counted_and_gloo_does_not_spin(group):
    before, spins = pulse._collectives()
    dist.all_reduce(torch.ones(1))
    assert (pulse._collectives()[0], spins) == (before + 1, False)


def test_nccl_is_recognised_where_the_script_named_no_backend(group):
    """This torch has no NCCL, so its tables get what `init_process_group()` writes there on a GPU."""
    world = dist.distributed_c10d._world
    world.pg_map[group] = (dist.Backend.UNDEFINED, world.pg_map[group][1])
    world.pg_backend_config[group] = "cuda:nccl"
    assert "nccl" not in dist.get_backend() and pulse._collectives()[1]
