"""--split layers, and the compress key's hooks, on a GPU."""

import re
import shutil

import pytest

from tests.runner.train.conftest import questions, tiny_llama  # noqa: F401

from .gpu_trainer import TRAINER, assert_learnt

DDP_SCRIPT = """
import sys, torch, torch.distributed as dist
backend, device = sys.argv[1:]
dist.init_process_group(backend)
torch.manual_seed(0)
layers = [each for _ in range(4) for each in (torch.nn.Linear(256, 256), torch.nn.Tanh())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device), bucket_cap_mb=0.1)
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(dist.get_rank())
inputs, losses = torch.randn(8, 256).to(device), []
for step in range(30):
    loss = (model(inputs) - inputs.sign() / 2).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 2, losses
del model
dist.destroy_process_group()
"""


@pytest.fixture
def flags(tiny_llama, questions):  # noqa: F811
    return [*TRAINER, "--model", tiny_llama, "--dataset", questions, "--global-batch-size", 8, "--lr", 0.01]


def test_two_stages_give_the_losses_of_one_process(cluster, flags):
    flags += ["--precision", "fp32", "--max-steps", 3]
    cluster.configure(flags, nodes=["a"])
    cluster.rankdeck("run")
    alone = [step["loss"] for step in cluster.metrics()]
    shutil.rmtree(cluster.folder / "output")
    cluster.configure([*flags, "--split", "layers"])
    assert "rank 1 holds layers 1-1" in cluster.rankdeck("run")
    assert [step["loss"] for step in cluster.metrics()] == pytest.approx(alone, abs=1e-3)


def test_two_stages_learn_in_4_bit_and_half_precision(cluster, flags):
    precision = "auto" if cluster.device == "cuda" else "bf16"
    flags += ["--load-in-4bit", "--gradient-checkpointing", "--precision", precision, "--max-steps", 10]
    cluster.configure([*flags, "--split", "layers"])
    cluster.rankdeck("run")
    assert_learnt(cluster.metrics())


def test_two_stages_answer_as_one_process_does(cluster, tiny_llama, tmp_path):  # noqa: F811
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Say ha."}')
    flags = ["--model", tiny_llama, "--generate", tmp_path / "prompts.jsonl", "--precision", "fp32"]
    answers = []
    for more, nodes in (([], ["a"]), (["--split", "layers"], ["a", "b"])):
        cluster.configure([*TRAINER, *flags, "--max-new-tokens", 8, *more], nodes=nodes)
        answers += re.findall(r'"answer": ".+"', cluster.rankdeck("run"))
    assert len(answers) == 2
    assert answers[0] == answers[1]


@pytest.mark.parametrize("mode", ["fp16", "powersgd"])
def test_a_ddp_script_learns_with_compression(cluster, mode):
    cluster.configure(["train.py", cluster.backend, cluster.device], DDP_SCRIPT, compress=mode)
    assert f'compress = "{mode}" is on' in cluster.rankdeck("run")
