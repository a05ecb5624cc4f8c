"""The loss in slices is the loss of the whole logits."""

import peft
import pytest
import torch
import transformers

from rankdeck.runner.train import loss
from rankdeck.runner.train.task import IGNORED
from tests.runner.train.conftest import SIZES, random_model

TWO_LAYERS = {"num_hidden_layers": 2}
MODELS = {
    "tied": lambda: random_model("llama", tie_word_embeddings=True, **TWO_LAYERS),
    "capped": lambda: random_model("gemma2", final_logit_softcapping=0.5, **TWO_LAYERS),
    "scaled": lambda: random_model("cohere", logit_scale=0.3, **TWO_LAYERS),
    "divided": lambda: random_model("granite", logits_scaling=4.0, **TWO_LAYERS),
    "with a bias": lambda: random_model("phi", **TWO_LAYERS),
    "skips its base model": lambda: random_model("opt", ffn_dim=32, word_embed_proj_dim=16, **TWO_LAYERS),
    "experts": lambda: random_model(
        "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, **TWO_LAYERS
    ),
    "multimodal": lambda: random_model("gemma4", final_logit_softcapping=0.5, **TWO_LAYERS),
    "masked": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES | TWO_LAYERS)),
    "adapted head": lambda: peft.get_peft_model(
        random_model("llama", **TWO_LAYERS),
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False),
    ),
}


def gradients(model):
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return found


@pytest.mark.parametrize("kind", MODELS)
def test_the_loss_and_gradients_are_those_of_the_whole_logits(monkeypatch, kind):
    model = MODELS[kind]().eval()
    tokens, labels = (torch.randint(2, 259, (3, 11)) for _ in range(2))
    logits = model(input_ids=tokens).logits
    labels[0] = logits[0].argmax(-1)
    labels[:, :3] = IGNORED
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    (expected * 0.25).backward()
    wanted = gradients(model)

    monkeypatch.setattr(loss, "SLICE_LOGITS", 259 * 7)
    rows = []
    model.get_output_embeddings().register_forward_hook(lambda _, __, output: rows.append(output.shape[:-1].numel()))
    scorer = loss.Scorer(model)
    score = scorer(lambda inputs: model(**inputs).logits, {"input_ids": tokens}, labels, 0.25)
    score.objective.backward()
    assert rows == [7, 7, 7, 3]
    torch.testing.assert_close(score.loss, expected.detach())
    torch.testing.assert_close(gradients(model), wanted)
    with torch.no_grad():
        score = scorer(lambda inputs: model(**inputs).logits, {"input_ids": tokens}, labels, None)
    assert score.correct == (logits.argmax(-1) == labels).sum() >= 8
