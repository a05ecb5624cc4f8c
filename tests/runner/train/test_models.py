"""Multimodal and quantised models, and what `final/` needs to be used."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.runner.train.conftest import save_model
from tests.runner.train.ranks import losses, train

QUICK = ("--max-steps", 2, "--global-batch-size", 4, "--eval-samples", 0, "--lr", 0.01)
SPLIT = ("--split", "layers", "--no-balance")


@pytest.mark.parametrize(
    ("family", "more", "loader"),
    [
        ("gemma4", (), peft.AutoPeftModelForCausalLM),
        pytest.param("gemma3", ("--lora-targets", "all-linear"), peft.AutoPeftModelForCausalLM, marks=pytest.mark.slow),
        pytest.param("mistral3", (), peft.AutoPeftModel, marks=pytest.mark.slow),
        pytest.param("mistral3", SPLIT, peft.AutoPeftModel, marks=pytest.mark.slow),
        ("qwen3_5", SPLIT, peft.AutoPeftModelForCausalLM),
    ],
)
def test_lora_adapts_only_the_language_model(nodes, tmp_path, tiny_llama, questions, family, more, loader):
    model = save_model(tmp_path / "model", tiny_llama, family, num_hidden_layers=8 if family == "qwen3_5" else 2)
    (model / "preprocessor_config.json").write_text('{"size": 32}')
    train(nodes[: 1 + (more == SPLIT)], "--model", model, "--dataset", questions, "--lora", *QUICK, *more)
    final = nodes[0] / "output/final"
    saved = load_file(final / "adapter_model.safetensors")
    assert all(each.any() and "vision" not in name for name, each in saved.items())
    assert json.loads((final / "adapter_config.json").read_text())["base_model_name_or_path"] == str(model)
    assert (
        peft.get_peft_model_state_dict(loader.from_pretrained(final), save_embedding_layers=False).keys()
        == saved.keys()
    )
    assert (final / "preprocessor_config.json").read_text() == '{"size": 32}'


def test_a_model_that_writes_no_text_is_refused_as_such(tmp_path, tiny_llama, questions):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    transformers.T5Config().save_pretrained(model)
    log = train([tmp_path], "--model", model, "--dataset", questions, status=2).log()
    assert "is of the type t5, which is no causal language model" in log


@pytest.mark.slow
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantised_checkpoint_can_be_split(nodes, tmp_path, tiny_llama, questions, bits):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    config = transformers.BitsAndBytesConfig(**{bits: True}, bnb_4bit_quant_type="nf4")
    transformers.AutoModelForCausalLM.from_pretrained(
        tiny_llama, quantization_config=config, device_map="cpu", dtype=torch.bfloat16
    ).save_pretrained(model)
    flags = ("--model", model, "--dataset", questions, "--lora", *QUICK, "--batch-size", 1)
    train(nodes[:2], *flags, *SPLIT)
    train(nodes[2:], *flags)
    assert losses(nodes[0]) == pytest.approx(losses(nodes[2]), abs=1e-3)
    assert (nodes[0] / "output/final/adapter_model.safetensors").exists()


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_base_model_stops_where_its_chats_taught_it_to(tmp_path, tiny_llama, lora):
    """As on Qwen's base models, the template's turns end in a token that is not the model's end of text."""
    base = save_model(
        tmp_path / "model", tiny_llama, "llama", vocab_size=260, num_hidden_layers=2, initializer_range=0.3
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("</s>", "<|im_end|>")
    tokenizer.save_pretrained(base)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    flags = ("--max-steps", 40, "--global-batch-size", 1, "--lr", 0.01, *(("--lora",) if lora else ()))
    train([tmp_path], "--model", base, "--dataset", "a.jsonl", *flags)

    loader = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt")
    written = loader.from_pretrained(tmp_path / "output/final").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(written[0, prompt.input_ids.shape[1] :]) == "Ho<|im_end|>" + "</s>" * lora
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "output/final").eos_token_id == [1, 259]
