import json

import pytest

from tests.runner.train import ranks

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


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
