"""A user's own script on NCCL, over two nodes: it trains, its hangs are found, and a stop frees the GPU."""

import re

import psutil
import pytest

from rankdeck.runner.agent.machine.gpus import Gpus
from tests.lab import wait_until

GIB = 1 << 30
START = """
import os, sys, time, torch, torch.distributed as dist

device, backend = sys.argv[1:]
dist.init_process_group(backend)
rank = dist.get_rank()
total = torch.tensor([rank + 1.0], device=device)
dist.all_reduce(total)
print(f"rank {rank} summed {total.item():g} on {dist.get_backend()}, pid {os.getpid()}")
"""
TRAIN = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).to(device))
model(torch.full((8, 64), float(rank), device=device)).mean().backward()
print(f"rank {rank} has gradient {model.module.weight.grad.mean().item():.2f}")
dist.destroy_process_group()
"""
ONE_STAYS_AWAY = """
if rank == 1:
    time.sleep(600)
dist.all_reduce(total)
total.item()
"""
# Each rank has then entered as many collectives as the other.
ALL_WAIT = """
groups = [dist.new_group(), dist.new_group()]
for group in (*groups, groups[rank]):
    dist.all_reduce(total, group=group)
    total.item()
"""
HOLD_MEMORY = """
held = torch.empty(2**30, dtype=torch.uint8, device=device)
print("holding")
while True:
    dist.all_reduce(total)
    time.sleep(0.1)
"""


def configure(cluster, script, **job):
    cluster.configure(["train.py", cluster.device, cluster.backend], START + script, **job)


def test_two_nodes_average_their_gradients(cluster):
    configure(cluster, TRAIN)
    printed = cluster.rankdeck("run")
    for rank in range(2):
        assert f"rank {rank} summed 3 on {cluster.backend}" in printed
        assert f"rank {rank} has gradient 0.50" in printed


@pytest.mark.parametrize(
    ("script", "words"), [(ONE_STAYS_AWAY, "waits for rank 1"), (ALL_WAIT, "no rank stands out")], ids=["one", "all"]
)
def test_a_hang_is_found(cluster, script, words):
    configure(cluster, script, stall_timeout=12, stop_grace=1)
    cluster.rankdeck("run", "--detach")
    cluster.await_log("summed 3", 2)
    wait_until(lambda: cluster.newest_run()["state"] == "failed", 60, "the hang to end the run")
    finding = cluster.newest_run()["findings"][0]
    assert finding["id"] == "rank-stalled" and words in finding["summary"]


def test_a_stop_ends_the_ranks_and_frees_their_memory(cluster):
    def used():
        return Gpus().read()[0].memory_used if cluster.device == "cuda" else None

    before = used()
    configure(cluster, HOLD_MEMORY)
    cluster.rankdeck("run", "--detach")
    ranks = [psutil.Process(int(pid)) for pid in re.findall(r"pid (\d+)", cluster.await_log("holding", 2))]
    during = used()
    cluster.rankdeck("stop")
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)
    # A GPU with unified memory reports none of its own.
    if before is not None:
        assert during >= before + 2 * GIB
        wait_until(lambda: used() < before + GIB // 4, 10, "the GPU's memory to be free")
