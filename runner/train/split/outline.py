"""Finds the parts of a model that are dealt out: its layers, its embedding and its head."""

from dataclasses import dataclass
from typing import Any

import torch

from ..errors import UsageError


@dataclass(frozen=True)
class Outline:
    """The strings are paths of modules."""

    layers: list[str]
    embedding: str
    head: str
    tied: bool
    embedding_width: int
    width: int
    """Of the hidden states that pass between layers."""

    def held(self, run: range) -> list[str]:
        """What the rank with these layers holds. A tied embedding is the head's weight, so it lies with the head."""
        is_last = run.stop == len(self.layers)
        embedding = [self.embedding] if (is_last if self.tied else run.start == 0) else []
        return [*embedding, *self.layers[run.start : run.stop], *([self.head] if is_last else [])]

    @property
    def parts(self) -> list[str]:
        return self.held(range(len(self.layers)))


def cannot_split(model: Any, reason: str) -> UsageError:
    return UsageError(f"--split layers cannot split {type(model).__name__}: {reason}. Run it without --split.")


def outline_of(skeleton: Any, ranks: int, trains_in_full: bool) -> Outline:
    config = skeleton.config.get_text_config()
    paths = {module: name for name, module in skeleton.named_modules()}
    count = getattr(config, "num_hidden_layers", None)
    stacks = [
        each
        for each in skeleton.get_decoder().modules()
        if isinstance(each, torch.nn.ModuleList) and len(each) == count
    ]
    embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    if not stacks or head not in paths or not isinstance(embedding, torch.nn.Embedding):
        raise cannot_split(skeleton, "it is not an embedding, one stack of layers and a head")
    stack = stacks[0]
    weights = [each for layer in stack for each in layer.parameters()]
    if len(set(weights)) < len(weights) or getattr(config, "num_kv_shared_layers", None):
        raise cannot_split(skeleton, "its layers share weights, or keys and values")
    if trains_in_full and skeleton.state_dict().keys() & dict(skeleton.named_buffers()).keys():
        raise cannot_split(skeleton, "it stores values that are not trained, so only --lora can be split")
    if len(stack) < ranks:
        raise UsageError(f"--split layers: the model has {len(stack)} layers for {ranks} ranks. Use fewer ranks.")
    return Outline(
        layers=[paths[layer] for layer in stack],
        embedding=paths[embedding],
        head=paths[head],
        tied=head.weight is embedding.weight,
        embedding_width=embedding.embedding_dim,
        width=config.hidden_size,
    )
