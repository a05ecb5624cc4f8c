import pytest
import torch
from safetensors.torch import load_file

from rankdeck.runner.train.group import RankGroup
from rankdeck.runner.train.sync.auto import Measured, choose
from rankdeck.runner.train.sync.powersgd import PowerSGD
from rankdeck.runner.train.weights import Weights
from tests.benchmarks import trainer_hosts
from tests.runner.train import faults
from tests.runner.train.ranks import TINY_CNN, checkpoints, losses, metrics, train


def test_fp16_stays_close_to_full(nodes, one_process):
    train(nodes[:2], *TINY_CNN, "--max-steps", 12, "--sync", "fp16")
    assert metrics(nodes[0])[-1]["sync"] == "fp16"
    assert losses(nodes[0]) == pytest.approx(losses(one_process), abs=2e-3)


def test_a_gradient_too_large_for_fp16_is_sent_again_at_a_lower_scale(nodes, tmp_path):
    flags = (*TINY_CNN, "--max-steps", 3, "--lr", 1, "--warmup-steps", 0)
    train(nodes[:2], *flags, "--sync", "fp16")
    train([tmp_path], *flags)
    norms = [record["gradient_norm"] for record in metrics(nodes[0])]
    assert norms[1] > 2000
    assert norms[:2] == pytest.approx([record["gradient_norm"] for record in metrics(tmp_path)][:2], rel=0.05)


@pytest.mark.parametrize("mode", ["powersgd", "diloco"])
def test_compressed_modes_learn_keep_ranks_alike_and_resume(nodes, mode):
    flags = ("--width", 8, "--global-batch-size", 48, "--lr", 0.003, "--sync", mode, "--diloco-steps", 7)
    train(nodes[:2], *flags, "--max-steps", 30)
    train(nodes[:2], *flags, "--max-steps", 80)
    records = metrics(nodes[0])
    assert [record["step"] for record in records] == list(range(1, 81))
    assert records[-1]["eval_loss"] < 0.8 * records[0]["initial_eval_loss"]
    one, other = (load_file(node / "output/checkpoints/step-00000080.safetensors") for node in nodes[:2])
    assert all(torch.allclose(one[name], other[name], atol=1e-6) for name in one if name.startswith("model/"))


def test_diloco_saves_only_between_rounds(nodes):
    train(nodes[:2], *TINY_CNN, "--sync", "diloco", "--diloco-steps", 5, "--max-steps", 7, "--checkpoint-every", 3)
    assert checkpoints(nodes[0]) == ["step-00000005.safetensors", "step-00000007.safetensors"]


def test_powersgd_does_not_depend_on_the_split(nodes, tmp_path):
    flags = (*TINY_CNN, "--max-steps", 6, "--sync", "powersgd")
    train(nodes, *flags, prepare=faults.slower_by_rank)
    train([tmp_path, tmp_path], *flags)
    assert losses(nodes[0]) == pytest.approx(losses(tmp_path), abs=1e-3)


def test_powersgd_delivers_in_time_what_it_leaves_out_even_after_a_zero_gradient():
    weights = Weights(torch.nn.Linear(60, 40), 0)
    sync = PowerSGD(weights, RankGroup(), rank=4)
    sync.reduce(1.0)
    gradient = torch.randn(len(weights.gradient), generator=torch.Generator().manual_seed(0))
    delivered = torch.zeros_like(gradient)
    for turn in range(12):
        weights.gradient.copy_(8 * gradient * (turn == 0))
        sync.reduce(8.0)
        delivered += weights.gradient / 8
    assert torch.allclose(delivered, gradient, atol=1e-3)
    assert sync.bytes_per_step() == 4 * (4 * (60 + 40) + 40)


@pytest.mark.parametrize(
    ("measured", "half", "advice"),
    [
        (Measured(10**7, step=1.0, exposed=0.01, full=0.05, fp16=0.06), False, False),
        (Measured(10**7, step=1.0, exposed=0.3, full=0.4, fp16=0.2), True, False),
        (Measured(10**7, step=1.0, exposed=0.9, full=1.0, fp16=0.5), True, True),
    ],
)
def test_auto_uses_fp16_only_where_it_pays_and_never_compresses_unasked(measured, half, advice):
    chosen, lines = choose(measured, diloco_steps=25)
    assert chosen == half
    assert any("--sync diloco" in line for line in lines) == advice


def test_auto_says_what_it_chose(nodes):
    ranks = train(nodes[:2], *TINY_CNN, "--max-steps", 7)
    assert f"sync auto chose {metrics(nodes[0])[-1]['sync']}: " in ranks.log()


@pytest.mark.slow
def test_auto_turns_to_fp16_on_a_slow_link(make_lab):
    flags = ["--max-steps", 7, "--global-batch-size", 16, "--eval-samples", 0]
    hosts = trainer_hosts.Hosts(make_lab(2), modules=(), memory=None)
    records = hosts.train(trainer_hosts.TRAINER, flags, (None, None), "50mbit", ranks=2)
    assert [records[0]["sync"], records[-1]["sync"]] == ["full", "fp16"]
