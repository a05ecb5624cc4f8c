"""However a batch is split, the losses are those of one process."""

import pytest
import torch

from rankdeck.runner.train.weights import Weights
from tests.runner.train import faults
from tests.runner.train.ranks import TINY_CNN, losses, metrics, train

FULL = (*TINY_CNN, "--max-steps", 12, "--sync", "full")


def same(expected):
    return pytest.approx(expected, abs=2e-5)


def column(record, name):
    return [rank[name] for rank in record["ranks"]]


def test_uneven_ranks_and_small_passes(nodes, one_process):
    train(nodes, *FULL, "--batch-size", 5, prepare=faults.slower_by_rank)
    records = metrics(nodes[0])
    assert losses(nodes[0]) == same(losses(one_process))
    assert records[-1]["eval_loss"] == same(metrics(one_process)[-1]["eval_loss"])
    assert len({tuple(column(record, "samples")) for record in records}) > 1


def test_no_balance_splits_evenly_and_records_the_waiting(nodes, one_process):
    train(nodes, *FULL, "--no-balance", prepare=faults.slower_by_rank)
    records = metrics(nodes[0])
    assert losses(nodes[0]) == same(losses(one_process))
    assert all(column(record, "samples") == [8, 8, 8] for record in records)
    assert all(min(column(record, "waiting_seconds")) == 0 < column(record, "peak_memory")[2] for record in records)


def test_the_norm_of_a_large_gradient_does_not_lose_its_small_terms():
    weights = Weights(torch.nn.Linear(4096, 4096), 0)
    weights.gradient.normal_(generator=torch.Generator().manual_seed(0))
    assert weights.gradient_norm() == pytest.approx(float(weights.gradient.double().norm()), rel=2e-5)


def test_more_ranks_than_samples(nodes, tmp_path):
    flags = (*FULL, "--global-batch-size", 2, "--eval-samples", 1, "--max-steps", 4)
    train(nodes, *flags)
    train([tmp_path], *flags)
    assert sorted(column(metrics(nodes[0])[0], "samples")) == [0, 1, 1]
    assert losses(nodes[0]) == same(losses(tmp_path))


def test_ranks_that_draw_other_first_weights_take_those_of_rank_0(nodes, one_process):
    train(nodes[:2], *FULL, prepare=faults.other_first_weights)
    assert losses(nodes[0]) == same(losses(one_process))


def test_memory_that_runs_out_after_part_of_the_gradient_has_left(nodes, tmp_path):
    flags = (*FULL, "--width", 24, "--max-steps", 3, "--lr", 0.001, "--no-balance")
    ranks = train(nodes[:2], *flags, prepare=faults.no_memory_late_in_backward_on_rank_1)
    train([tmp_path], *flags)
    assert column(metrics(nodes[0])[-1], "batch_size") == [128, 3]
    assert "no room for 12 samples" in ranks.log(1)
    assert losses(nodes[0]) == same(losses(tmp_path))


@pytest.mark.slow
def test_a_real_memory_limit_shrinks_the_passes(tmp_path):
    flags = ("--image-size", 128, "--global-batch-size", 512, "--batch-size", 512, "--eval-samples", 0)
    train([tmp_path], *flags, "--max-steps", 1, prepare=faults.little_memory)
    assert 0 < column(metrics(tmp_path)[-1], "batch_size")[0] < 512


def test_no_room_for_one_sample_ends_every_rank_with_advice(nodes):
    ranks = train(nodes[:2], *FULL, "--eval-samples", 0, prepare=faults.no_memory_at_all_on_rank_1, status=1)
    assert "Rank 1 runs out of memory with one sample" in ranks.log(0)


def test_memory_that_runs_out_between_the_passes_is_named(nodes):
    ranks = train(nodes[:2], *FULL, "--sync", "fp16", prepare=faults.no_memory_to_send_on_rank_1, status=None)
    assert ranks.processes[1].exitcode == 1
    assert "error: Memory ran out between the passes" in ranks.log(1)
    assert "Traceback" not in ranks.log(1)


def test_nccl_gets_its_memory_before_the_model_is_loaded(nodes):
    ranks = train(nodes[:2], "--dataset", "./absent", prepare=faults.gloo_posing_as_nccl, status=2)
    assert ranks.log().startswith("all-reduce")


@pytest.mark.slow
def test_text_of_many_lengths_is_weighted_by_tokens(nodes, tmp_path, tiny_llama, questions):
    flags = ("--model", tiny_llama, "--dataset", questions, "--lora", "--lr", 0.01, "--max-steps", 6)
    train(nodes, *flags, "--sync", "full", "--batch-size", 3, "--gradient-checkpointing", prepare=faults.slower_by_rank)
    train([tmp_path], *flags, "--batch-size", 32)
    assert losses(nodes[0]) == same(losses(tmp_path))
