import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.runner.train import faults
from tests.runner.train.ranks import losses, metrics, train


def answer_loss(model, folder, rows):
    """The loss on the completions, worked out by transformers alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for row in rows:
        prompt = tokenizer(row["prompt"] + "\n").input_ids
        answer = [*tokenizer(row["completion"]).input_ids, tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        with torch.no_grad():
            total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


def load_4bit(folder):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


@pytest.fixture
def held_out(tmp_path):
    rows = [{"prompt": f"Say ha {n} times.", "completion": "ha" * (n - 195)} for n in range(200, 204)]
    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return rows


@pytest.fixture
def fine_tune(tmp_path, nodes, questions, held_out):
    """Trains on two nodes, and returns the final folder and the held-out loss that the trainer reported."""

    def run(model, *flags):
        data = ("--dataset", questions, "--eval-dataset", tmp_path / "held.jsonl", "--global-batch-size", 8)
        train(nodes[:2], "--model", model, *data, "--lr", 0.01, "--max-steps", 12, "--warmup-steps", 0, *flags)
        records = metrics(nodes[0])
        assert records[-1]["eval_loss"] < 0.8 * records[0]["initial_eval_loss"]
        assert records[-1]["tokens_per_second"] > records[-1]["samples_per_second"]
        return nodes[0] / "output/final", records[-1]["eval_loss"]

    return run


@pytest.mark.slow
def test_a_full_fine_tune_loads_with_transformers(fine_tune, tiny_llama, held_out):
    final, reported = fine_tune(tiny_llama)
    model = transformers.AutoModelForCausalLM.from_pretrained(final)
    assert answer_loss(model, final, held_out) == pytest.approx(reported, abs=1e-4)
    assert model.config.use_cache


@pytest.mark.slow
def test_lora_loads_with_peft_and_frozen_weights_are_not_saved(fine_tune, tiny_llama, held_out):
    final, reported = fine_tune(tiny_llama, "--lora")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(final)
    assert answer_loss(model, final, held_out) == pytest.approx(reported, abs=1e-4)
    config = model.peft_config["default"]
    assert (config.r, config.lora_alpha, set(config.target_modules)) == (16, 32, {"q_proj", "v_proj"})
    assert all("lora_" in name for name in load_file(final.parent / "checkpoints/step-00000012.safetensors"))


@pytest.mark.parametrize("already_quantised", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_4bit_lora_loads_with_peft(fine_tune, tiny_llama, held_out, tmp_path, already_quantised):
    if already_quantised:
        load_4bit(tiny_llama).save_pretrained(tmp_path / "nf4")
        transformers.AutoTokenizer.from_pretrained(tiny_llama).save_pretrained(tmp_path / "nf4")
        final, reported = fine_tune(tmp_path / "nf4", "--lora")
    else:
        final, reported = fine_tune(tiny_llama, "--load-in-4bit", "--gradient-checkpointing")
    # In training mode, since on some CPUs bitsandbytes infers with a coarser kernel. The model has no dropout.
    model = peft.PeftModel.from_pretrained(load_4bit(tiny_llama), final).train()
    assert answer_loss(model, final, held_out) == pytest.approx(reported, abs=1e-3)


@pytest.mark.slow
def test_lora_resumes_exactly_with_dropout_and_from_a_moved_model(nodes, tiny_llama, questions, tmp_path):
    flags = ("--dataset", questions, "--lora", "--lora-dropout", 0.3, "--lr", 0.01, "--global-batch-size", 4)
    train(nodes[:1], "--model", tiny_llama, *flags, "--max-steps", 6)
    train(nodes[1:2], "--model", tiny_llama, *flags, "--max-steps", 3)
    train(nodes[1:2], "--model", shutil.copytree(tiny_llama, tmp_path / "moved"), *flags, "--max-steps", 6)
    assert losses(nodes[1]) == losses(nodes[0])


@pytest.mark.slow
def test_ranks_with_other_data_or_other_frozen_weights_do_not_train(nodes, tiny_llama):
    for node, text in zip(nodes, ("some words " * 50, "same words " * 50, "some words " * 50), strict=True):
        (node / "data.txt").write_text(text)
        shutil.copytree(tiny_llama, node / "model")
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tiny_llama)).save_pretrained(
        nodes[2] / "model"
    )
    flags = ("--model", "model", "--dataset", "data.txt", "--lora")
    assert "The ranks differ: --dataset is" in train(nodes[:2], *flags, status=2).log()
    assert "The ranks differ: --model is" in train(nodes[::2], *flags, status=2).log()


def test_bad_data_on_one_node_is_named_on_all_before_anything_is_written(nodes, tiny_llama):
    (nodes[0] / "data.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    (nodes[1] / "data.jsonl").write_text('{"text": "a"}\n{"text": "b\n')
    ranks = train(nodes[:2], "--model", tiny_llama, "--dataset", "data.jsonl", status=2)
    assert "error: On rank 1: data.jsonl, line 2: " in ranks.log(0)
    assert not (nodes[0] / "output").exists()


def test_a_disk_too_full_for_the_final_model_costs_no_training(nodes, tiny_llama, questions):
    flags = ("--model", tiny_llama, "--dataset", questions, "--max-steps", 1)
    train(nodes[:1], *flags)
    ranks = train(nodes[:1], *flags, prepare=faults.full_disk, status=1)
    assert "error: Cannot write output/final: " in ranks.log()
    assert (nodes[0] / "output/final/model.safetensors").exists()


def test_held_out_files_are_not_trained_on_or_ignored_in_silence(tmp_path, tiny_llama):
    (tmp_path / "data").mkdir()
    for name in ("train.txt", "valid.txt"):
        (tmp_path / "data" / name).write_text("some words")
    (tmp_path / "held.csv").write_text("text\n")
    log = train([tmp_path], "--model", tiny_llama, "--dataset", "data", "--eval-dataset", "held.csv", status=2).log()
    assert "warning: data/valid.txt is trained on" in log
    assert "error: The held-out data has nothing" in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--lora", "--lora-targets", "q_proj,vproj"), "the model has no vproj"),
        (("--seq-len", 257), "more than the 256 tokens"),
        (("--seq-len", 4), "Raise it"),
        (("--eval-samples", 120), "leaves none"),
        (("--model", "."), "Cannot load --model ."),
        (("--model", "./absent"), "Cannot load --model ./absent"),
    ],
)
def test_mistakes(tmp_path, tiny_llama, questions, flags, message):
    assert message in train([tmp_path], "--model", tiny_llama, "--dataset", questions, *flags, status=2).log()


@pytest.mark.slow
def test_bf16_stays_close_to_fp32(nodes, tiny_llama, questions):
    flags = ("--model", tiny_llama, "--dataset", questions, "--lora", "--max-steps", 2, "--global-batch-size", 4)
    train(nodes[:1], *flags)
    train(nodes[1:2], *flags, "--precision", "bf16")
    assert losses(nodes[0]) != losses(nodes[1]) == pytest.approx(losses(nodes[0]), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "loader"), [("gpt2", transformers.AutoModelForCausalLM), ("bert", transformers.AutoModelForMaskedLM)]
)
def test_built_in_models_learn_synthetic_text(nodes, model, loader):
    sizes = ("--width", 64, "--seq-len", 16, "--global-batch-size", 8, "--eval-samples", 16)
    train(nodes[:2], "--model", model, *sizes, "--max-steps", 25, "--lr", 0.01)
    records = metrics(nodes[0])
    assert records[-1]["eval_loss"] < 0.8 * records[0]["initial_eval_loss"]
    assert loader.from_pretrained(nodes[0] / "output/final").config.model_type == model
