"""--split layers gives the losses, the checkpoints and the final model of one process."""

import json
import math
import re
from functools import partial

import peft
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.train.split.deal import Costs, deal, memory_needed, net_of_waiting
from tests.runner.train import faults
from tests.runner.train.conftest import save_model
from tests.runner.train.ranks import checkpoints, losses, metrics, start, train

NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
SPLIT = ("--split", "layers", "--no-balance")
slow = partial(pytest.param, marks=pytest.mark.slow)


def same(expected):
    return pytest.approx(expected, abs=5e-5)


def column(folder, name):
    return [rank[name] for rank in metrics(folder)[-1]["ranks"]]


@pytest.fixture
def flags_for(tmp_path, tiny_llama, questions):
    """Saves a random six-layer model of a family, and returns the flags that train it."""

    def make(family, **settings):
        folder = save_model(tmp_path / "model", tiny_llama, family, **settings)
        data = ("--dataset", questions, "--global-batch-size", 8, "--eval-samples", 4)
        return "--model", folder, *data, "--lr", 0.003, "--warmup-steps", 0, "--max-steps", 3

    return make


def final_weights(folder):
    final = folder / "output/final"
    loader = peft.AutoPeftModelForCausalLM if any(final.glob("adapter*")) else transformers.AutoModelForCausalLM
    return loader.from_pretrained(final).state_dict()


@pytest.mark.parametrize(
    ("family", "settings", "more"),
    [
        ("llama", {"tie_word_embeddings": True}, ("--gradient-checkpointing",)),
        ("llama", {}, ("--load-in-4bit",)),
        slow("qwen3", {"tie_word_embeddings": True}, ("--lora", "--gradient-checkpointing")),
        slow("qwen2", {}, ("--lora", "--lora-targets", "all-linear")),
        slow("mistral", {"sliding_window": 8}, ()),
        slow("gemma2", {"sliding_window": 8}, ("--lora",)),
        slow("gemma3_text", {"sliding_window": 8}, ()),
        slow("phi", {}, ()),
        slow("phi3", {}, ("--lora",)),
        slow("gpt2", NO_DROPOUT, ()),
        slow("bloom", {}, ()),
        slow("qwen3_5", {}, ("--lora", "--lora-targets", "all-linear")),
        slow("gemma3", {"sliding_window": 8}, ("--lora",)),
    ],
)
def test_three_stages_train_as_one_process_does(nodes, tmp_path, flags_for, family, settings, more):
    flags, alone = (*flags_for(family, **settings), *more), tmp_path / "alone"
    whole = start([alone], *flags)
    ranks = train(nodes, *flags, *SPLIT)
    whole.wait()
    assert losses(nodes[0]) == same(losses(alone))
    for name in ("eval_loss", "eval_accuracy", "gradient_norm"):
        assert metrics(nodes[2])[-1][name] == pytest.approx(metrics(alone)[-1][name], rel=1e-3)
    ours, theirs = final_weights(nodes[0]), final_weights(alone)
    assert ours.keys() == theirs.keys()
    # AdamW moves a weight whose gradient is all rounding, as a key's bias is, by a whole step either way.
    assert all((ours[name] - each).abs().mean() < 1e-4 for name, each in theirs.items() if "bias" not in name)
    assert re.findall(r"rank (\d) holds layers", ranks.log()) == ["0", "1", "2"]
    # bitsandbytes and transformers warn of optional kernels.
    assert not [line for line in ranks.log(1).splitlines() if not re.search("kernels-community|falling back", line)]
    (total,) = column(alone, "weight_bytes")
    assert max(column(nodes[0], "weight_bytes")) < 0.6 * total <= sum(column(nodes[0], "weight_bytes"))
    assert (sum(column(nodes[0], "layers")), sum(column(nodes[0], "share"))) == (6, pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize("more", [(), slow(("--lora",))])
def test_a_checkpoint_resumes_without_the_first_node_then_on_no_split_and_back(nodes, tmp_path, flags_for, more):
    flags, alone = (*flags_for("llama", tie_word_embeddings=True), *more), tmp_path / "alone"
    whole = start([alone], *flags, "--max-steps", 8)
    train(nodes, *flags, *SPLIT, "--max-steps", 2)
    train(nodes[1:], *flags, "--split", "layers", "--max-steps", 4)
    train(nodes[2:], *flags, "--max-steps", 6)
    train([nodes[2], nodes[0], nodes[0]], *flags, *SPLIT, "--max-steps", 8)
    whole.wait()
    assert losses(nodes[2]) == same(losses(alone))


@pytest.mark.slow
def test_a_stop_saves_on_every_node_and_a_full_disk_is_named(nodes, flags_for):
    flags = (*flags_for("llama"), *SPLIT, "--max-steps", 10**6)
    ranks = start(nodes[:2], *flags)
    ranks.wait_for("ranks  share 50% 50%")
    ranks.processes[1].terminate()
    ranks.wait()
    saved = [f"step-{len(losses(nodes[0])):08d}.safetensors"]
    assert checkpoints(nodes[0]) == checkpoints(nodes[1]) == saved
    (nodes[1] / "output/metrics.jsonl").unlink()
    ranks = train(nodes[:2], *flags, "--checkpoint-every", 1, prepare=faults.full_disk_on_rank_1, status=1)
    assert "On rank 1: Cannot write output/checkpoints" in ranks.log()


@pytest.mark.slow
def test_a_stage_that_runs_out_of_memory_shrinks_every_pass(nodes, tmp_path, flags_for):
    flags = (*flags_for("llama"), "--global-batch-size", 30, "--max-steps", 2, "--eval-samples", 0)
    whole = start([tmp_path], *flags)
    ranks = train(nodes, *flags, *SPLIT, prepare=faults.no_memory_for_two_samples_on_rank_1)
    whole.wait()
    assert "rank 1 had no room for 2 samples a pass" in ranks.log()
    assert losses(nodes[0]) == same(losses(tmp_path))


def test_a_model_that_does_not_fit_names_the_flag_and_the_memory(nodes, flags_for):
    flags, small = flags_for("llama"), partial(faults.with_room, [500_000] * 3)
    log = train(nodes, *flags, prepare=small, status=1).log()
    assert "needs 1.2 MiB, and 0.5 MiB are free. With --split layers, each of 3 ranks needs about 0.4 MiB" in log
    log = train(nodes[:2], *flags, *SPLIT, prepare=small, status=1).log()
    assert "These 2 ranks are too small" in log
    assert "would need 0.6 MiB, 0.6 MiB" in log
    assert "too small for --split layers" in train(nodes[:1], *flags, *SPLIT, prepare=small, status=1).log()
    word, _, figures = train(nodes[:1], *flags, "--show-memory", prepare=small).log().partition(" ")
    weights = sum(each.numel() for each in transformers.AutoModelForCausalLM.from_pretrained(flags[1]).parameters())
    assert word == "memory"
    assert json.loads(figures)["needed"] - json.loads(figures)["free"] > 16 * weights - 500_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"num_hidden_layers": 1}, "has 1 layers for 2 ranks"),
        ("ctrl", {"n_embd": 32, "dff": 64, "n_layer": 6, "n_head": 2}, None),
        ("rwkv", {}, "cannot split RwkvForCausalLM"),
    ],
)
def test_other_models_are_refused_or_train_rightly(nodes, tmp_path, flags_for, family, settings, message):
    flags = flags_for(family, **settings | NO_DROPOUT)
    if message:
        assert message in train(nodes[:2], *flags, *SPLIT, status=2).log()
        return
    train(nodes[:2], *flags, *SPLIT)
    train([tmp_path], *flags)
    assert losses(nodes[0]) == same(losses(tmp_path))


@pytest.mark.slow
def test_gpt2_from_random_weights(nodes):
    flags = ("--model", "gpt2", "--width", 128, "--seq-len", 8, "--global-batch-size", 4, "--eval-samples", 4)
    train(nodes[:2], *flags, *SPLIT, "--max-steps", 1)
    train(nodes[2:], *flags, "--max-steps", 1)
    assert metrics(nodes[0])[0]["initial_eval_loss"] == same(metrics(nodes[2])[0]["initial_eval_loss"])
    assert final_weights(nodes[0]).keys() == final_weights(nodes[2]).keys()


def test_layers_follow_speed_within_memory_and_ignore_noise():
    costs, ample = Costs([1.0] * 21, [10] * 21), [math.inf] * 3
    assert [len(run) for run in deal(costs, [1, 0.6, 0.5], ample)] == [10, 6, 5]
    assert [len(run) for run in deal(costs, [1, 0.6, 0.5], [40, 200, 200])] == [4, 9, 8]
    assert [len(run) for run in deal(costs, [1.15, 1, 0.97], ample)] == [7, 7, 7]
    assert deal(costs, [1, 1, 1], [69, 70, 70]) is None


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=12),
    st.lists(st.tuples(st.floats(0.01, 100), st.integers(0, 60)), min_size=1, max_size=4),
)
def test_every_layer_goes_to_one_rank_that_has_room(sizes, ranks):
    costs, (speeds, room) = Costs(sizes, sizes, activations=1), zip(*ranks, strict=True)
    assert (deal(costs, speeds, [math.inf] * len(ranks)) is None) == (len(sizes) < len(ranks))
    if runs := deal(costs, speeds, room):
        assert [layer for run in runs for layer in run] == list(range(len(sizes)))
        assert all(0 < memory_needed(costs, run, rank, len(runs)) <= room[rank] for rank, run in enumerate(runs))


def test_the_first_rank_gets_more_layers_than_its_speed_alone_would_give_it():
    costs, room = Costs([1.0] * 21, [1] * 21), [math.inf] * 3
    assert [*map(len, deal(costs, net_of_waiting([1, 0.6, 0.5], 15), room))] == [11, 6, 4]
    assert [*map(len, deal(costs, net_of_waiting([1, 1, 1], 15), room))] == [7, 7, 7]
