"""What a model is counted to need, and what a rank does where that is too much."""

import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rankdeck.runner.train.footprint import Footprint
from rankdeck.runner.train.group import RankGroup
from rankdeck.runner.train.model_source import ModelSource
from rankdeck.runner.train.options import parse
from tests.benchmarks.trainer_memory import GIB, QWEN_7B
from tests.runner.train import faults
from tests.runner.train.conftest import save_model
from tests.runner.train.ranks import losses, metrics, train


def footprint_of(folder, *flags, precision="bf16"):
    options = parse(["--model", str(folder), "--dataset", "synthetic_text", *flags])
    source = ModelSource(options)
    return Footprint(source, options, precision), source


def test_a_7b_model_is_planned_to_fit_a_card_of_8_gb(tmp_path):
    transformers.Qwen2Config(**QWEN_7B).save_pretrained(tmp_path)
    footprint, _ = footprint_of(tmp_path, "--load-in-4bit")
    plan = footprint.plan(2048, 7 * GIB)
    assert (plan.pass_size, plan.checkpointing) == (1, True)
    assert 5.1 * GIB < footprint.total < plan.peak < 7 * GIB
    assert not footprint.plan(2048, 80 * GIB).checkpointing


def test_experts_are_not_counted_as_4_bit(tmp_path):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128}
    transformers.Qwen3MoeConfig(**sizes, num_experts=128, moe_intermediate_size=768).save_pretrained(tmp_path)
    assert footprint_of(tmp_path, "--load-in-4bit")[0].total == pytest.approx(56 * GIB, rel=0.02)


def quantise(folder, **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder.with_name("quantised"))
    return folder.with_name("quantised")


def as_fp8(folder):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.ones([size // 128 for size in tensors[name].shape])
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("family", "convert"),
    [
        ("qwen3_moe", partial(quantise, load_in_4bit=True, bnb_4bit_quant_type="nf4")),
        ("llama", partial(quantise, load_in_4bit=True, llm_int8_skip_modules=["lm_head", "model.layers.0.mlp"])),
        ("llama", partial(quantise, load_in_8bit=True)),
        ("llama", as_fp8),
    ],
    ids=["experts", "some left out", "8-bit", "fp8"],
)
def test_a_quantised_model_is_counted_as_it_loads(tmp_path, tiny_llama, family, convert):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64} if "moe" in family else {}
    folder = convert(save_model(tmp_path / "model", tiny_llama, family, **sizes, **experts))
    footprint, source = footprint_of(folder, "--eval-only", precision="fp32")
    model = source.pretrained(RankGroup())
    assert footprint.total == pytest.approx(sum(each.nbytes for each in model.state_dict().values()), rel=0.03)


@pytest.mark.parametrize("split", [(), pytest.param(("--split", "layers", "--no-balance"), marks=pytest.mark.slow)])
def test_gradient_checkpointing_comes_by_itself_and_changes_no_loss(nodes, tmp_path, tiny_llama, split):
    model = save_model(tmp_path / "model", tiny_llama, "llama", num_hidden_layers=12)
    flags = ("--model", model, "--dataset", "synthetic_text", "--seq-len", 256, "--lora", "--eval-samples", 0)
    flags += ("--max-steps", 2, "--global-batch-size", 2, "--lr", 0.01)
    assert "uses gradient checkpointing" not in train(nodes[2:], *flags).log()
    ranks = nodes[:2] if split else nodes[:1]
    planned = train(ranks, *flags, *split, prepare=partial(faults.with_room, [3_500_000] * 2))
    assert "no room for a sample of 256 tokens" in planned.log()
    surprised = train(ranks, *flags, *split, "--output", "other", prepare=faults.no_memory_without_checkpointing)
    assert "had no room for 1 sample a pass; now it uses gradient checkpointing" in surprised.log()
    assert losses(nodes[0]) == pytest.approx(losses(nodes[2]), abs=1e-5)


def test_slices_of_logits_change_no_gradient_that_is_sent_or_handed_back(nodes, tmp_path, tiny_llama, questions):
    flags = ("--model", tiny_llama, "--dataset", questions, "--max-steps", 2, "--lr", 0.01, "--sync", "full")
    train([tmp_path], *flags)
    expected = [(each["loss"], each["gradient_norm"]) for each in metrics(tmp_path)]
    for folders, more in ((nodes[:2], ()), ([nodes[2], nodes[2]], ("--split", "layers", "--no-balance"))):
        train(folders, *flags, *more, prepare=faults.small_slices_of_logits)
        for record, figures in zip(metrics(folders[0]), expected, strict=True):
            assert (record["loss"], record["gradient_norm"]) == pytest.approx(figures, rel=1e-4)
