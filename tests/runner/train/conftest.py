import json
import shutil

import pytest

from tests.runner.train import ranks

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LINEAR_ATTENTION = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
# For each multimodal family, what its language model and its vision tower need besides the sizes.
_MULTIMODAL = {
    "gemma3": ({}, {"image_size": 32, "patch_size": 2}),
    "gemma4": ({"hidden_size_per_layer_input": 0, "global_head_dim": 16}, {"num_key_value_heads": 2, "head_dim": 8}),
    "mistral3": ({"model_type": "mistral"}, {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (_LINEAR_ATTENTION, {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
}


def random_model(family, **settings):
    """A small model of a family, with random weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    if family not in _MULTIMODAL:
        config = transformers.AutoConfig.for_model(family, **SIZES | settings)
        return transformers.AutoModelForCausalLM.from_config(config)
    text, vision = _MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=SIZES | text | settings, vision_config=_TOWER | vision
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_model(folder, tokenizer_folder, family, **settings):
    random_model(family, **settings).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(tokenizer_folder / name, folder)
    return folder


@pytest.fixture
def nodes(tmp_path):
    """The separate folders of three nodes."""
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    return folders


@pytest.fixture(scope="session")
def one_process(tmp_path_factory):
    """The folder of twelve steps of the tiny CNN, which other runs must match."""
    folder = tmp_path_factory.mktemp("one-process")
    ranks.train([folder], *ranks.TINY_CNN, "--max-steps", 12)
    return folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random two-layer Llama, whose tokens are bytes."""
    import tokenizers
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("tiny-llama")
    pieces = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġy"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "y")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(pieces),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def questions(tmp_path_factory):
    """Prompts and completions of many lengths."""
    path = tmp_path_factory.mktemp("data") / "questions.jsonl"
    rows = [{"prompt": f"Say ha {n} times.", "completion": "ha" * (1 + n % 23)} for n in range(120)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
