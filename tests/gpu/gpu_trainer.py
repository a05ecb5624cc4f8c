"""The built-in trainer on a GPU: bf16, 4-bit, and running out of memory."""

import math

import pytest

from rankdeck.runner.agent.machine.gpus import Gpus
from tests.runner.train.conftest import questions, tiny_llama  # noqa: F401

TRAINER = ["-m", "rankdeck.runner.train"]
# Takes all but 2 GiB of the GPU before the trainer starts, so that any card is a small one.
CROWDED = """
import runpy, torch
if torch.cuda.is_available():
    held = torch.empty(max(0, torch.cuda.mem_get_info()[0] - 2**31), dtype=torch.uint8, device="cuda")
else:
    convolve = torch.nn.Conv2d.forward
    def forward(layer, images):
        if len(images) > 4:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return convolve(layer, images)
    torch.nn.Conv2d.forward = forward
runpy.run_module("rankdeck.runner.train", run_name="__main__")
"""


def assert_learnt(metrics):
    assert all(math.isfinite(step["loss"]) for step in metrics)
    assert metrics[-1]["eval_loss"] < metrics[0]["initial_eval_loss"]


def test_it_learns_in_bf16_over_two_nodes(cluster):
    if cluster.device == "cuda" and Gpus().read()[0].capability < (8, 0):
        pytest.skip("this GPU has no bf16")
    flags = ["--width", 4, "--global-batch-size", 32, "--eval-samples", 64, "--lr", 0.003, "--max-steps", 30]
    cluster.configure([*TRAINER, *flags, "--precision", "bf16", "--backend", cluster.backend])
    assert "in bf16" in cluster.rankdeck("run")
    assert_learnt(cluster.metrics())


def test_it_learns_in_4_bit_over_two_nodes(cluster, tiny_llama, questions):  # noqa: F811
    flags = ["--model", tiny_llama, "--dataset", questions, "--load-in-4bit", "--lr", 0.01, "--max-steps", 10]
    cluster.configure([*TRAINER, *flags, "--global-batch-size", 8, "--backend", cluster.backend])
    cluster.rankdeck("run")
    assert_learnt(cluster.metrics())


def test_it_shrinks_its_passes_when_memory_runs_out(cluster):
    # On the GPU, the first layer's output alone takes 4 GiB for a whole pass.
    width, batch, side = (64, 256, 256) if cluster.device == "cuda" else (2, 16, 32)
    flags = ["--width", width, "--image-size", side, "--batch-size", batch, "--global-batch-size", batch]
    flags += ["--precision", "fp32", "--eval-samples", 0, "--max-steps", 3]
    cluster.configure(["train.py", *flags], CROWDED, nodes=["a"])
    assert "had no room for" in cluster.rankdeck("run")
    (rank,) = cluster.metrics()[-1]["ranks"]
    assert rank["batch_size"] < batch == rank["samples"]
