"""Steps timed by CUDA events, and `balance` over NCCL."""

import pytest
import torch

from tests.benchmarks.speed_scripts import TRAINER

LOOP = """
import sys, time, torch, torch.distributed as dist

device, backend, case = sys.argv[1:]
dist.init_process_group(backend)
is_second, on_gpu = dist.get_rank() == 1, device == "cuda"

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        time.sleep(0.3 * (is_second and case == "loader"))
        return torch.ones(4, 64)

class Model(torch.nn.Linear):
    def forward(self, batch):
        if is_second and case == "compute":
            # The host goes on at once, so only the GPU's own clock sees this. It lasts 0.2 s at 3 GHz.
            torch.cuda._sleep(600_000_000) if on_gpu else time.sleep(0.2)
        return super().forward(batch)

torch.manual_seed(0)
model = Model(64, 64).to(device)
wrapped = model if case == "graph" else torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), capturable=on_gpu)
inputs = torch.zeros(4, 64, device=device)

def step():
    wrapped(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

for number, batch in enumerate(torch.utils.data.DataLoader(Data(), batch_size=None, pin_memory=on_gpu)):
    if on_gpu:
        # From here on, whatever waits for the GPU raises an error.
        torch.cuda.set_sync_debug_mode("error" if number > 3 and case != "graph" else "default")
    inputs.copy_(batch, non_blocking=True)
    if case == "graph" and on_gpu and number == 8:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    graph.replay() if case == "graph" and on_gpu and number >= 8 else step()
if on_gpu:
    torch.cuda.set_sync_debug_mode("default")
print(f"weights {model.weight.sum().item():.4f}")
dist.destroy_process_group()
"""


def train(cluster, case, **job):
    cluster.configure(["train.py", cluster.device, cluster.backend, case], LOOP, **job)
    printed = cluster.rankdeck("run")
    assert "no longer timed" not in printed
    return printed


@pytest.mark.parametrize(
    ("case", "bottleneck", "part"), [("loader", "data", "data"), ("compute", "slow-rank", "compute")]
)
def test_a_delay_is_found_without_waiting_for_the_gpu(cluster, case, bottleneck, part):
    train(cluster, case)
    timing = cluster.newest_run()["timing"]
    first, second = timing["ranks"]
    assert timing["bottleneck"] == bottleneck and second[part] > 0.15 and first["waiting"] > 0.1, timing


def test_a_step_can_be_recorded_as_a_cuda_graph(cluster):
    def weights(case):
        return float(train(cluster, case, nodes=("a",)).partition("weights ")[2].split()[0])

    assert weights("graph") == pytest.approx(weights("plain"), abs=1e-2)


def test_balance_moves_batches_between_gpus_and_keeps_the_weights(cluster):
    script = TRAINER.replace("use_cpu=True", f"use_cpu={cluster.device == 'cpu'}")
    weights = []
    for balance in (False, True):
        cluster.configure(["train.py", 0.01, 0.2 * balance, 10], script, balance=balance)
        assert ("balance now gives the ranks" in cluster.rankdeck("run")) == balance
        weights.append(torch.load(cluster.folder / "weights.pt", map_location="cpu"))
    assert (weights[0] - weights[1]).abs().max() < 1e-4
