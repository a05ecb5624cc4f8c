"""Generates text with a split model.

The last rank has the logits, so it runs transformers' own `generate`, with the model's settings and stop tokens. Before
each forward pass it tells the other ranks the new tokens. They run their layers, each with its own key-value cache.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..errors import require
from ..group import RankGroup
from .outline import cannot_split
from .stage import Stage


class Relay:
    def __init__(self, stage: Stage, group: RankGroup) -> None:
        self._stage, self._group = stage, group
        self._caches = require("transformers", "--generate").cache_utils
        arguments = inspect.signature(stage.base.forward).parameters
        self._cache_name = next((name for name in ("cache", "past_key_values") if name in arguments), "")
        self._takes_positions = "position_ids" in arguments
        if not self._cache_name:
            raise cannot_split(stage.base, "it has no key-value cache")
        stage.model.eval()

    @torch.no_grad()
    def run(self, answer: Callable[[Callable[..., torch.Tensor]], str]) -> str:
        """Call `answer` on the last rank, with a `generate` that uses all ranks. Each returns its result."""
        stage = self._stage
        if not stage.is_last:
            return self._serve()

        def before(_: Any, __: Any, named: dict[str, Any]) -> None:
            self._group.gather(named["input_ids"][0].tolist())
            if stage.outline.tied:
                self._send(stage.base.get_submodule(stage.outline.embedding)(named["input_ids"]), 0)
            stage.receive(self._take(named["input_ids"], stage.outline.width, self._group.rank - 1))

        def after(_: Any, __: Any, named: dict[str, Any], ___: Any) -> None:
            self._keep_in_step(named[self._cache_name], named["input_ids"])

        def generate(**settings: Any) -> torch.Tensor:
            tokens: torch.Tensor = stage.base.generate(**settings, num_beams=1, **self._new_cache())
            return tokens

        with (
            stage.base.register_forward_pre_hook(before, with_kwargs=True),
            stage.base.register_forward_hook(after, with_kwargs=True),
        ):
            text = answer(generate)
        self._group.gather(text)
        return text

    def _serve(self) -> str:
        """Run this rank's layers on each list of tokens from the last rank, until it sends the answer."""
        stage, group, cache = self._stage, self._group, self._new_cache()
        seen = 0
        while not isinstance(message := group.gather(None)[-1], str):
            tokens, received = torch.tensor([message], device=group.device), None
            if not stage.is_first:
                received = self._take(tokens, stage.outline.width, group.rank - 1)
            elif stage.outline.tied:
                received = self._take(tokens, stage.outline.embedding_width, group.size - 1)
            inputs = {"input_ids": tokens, "use_cache": True, **cache}
            if self._takes_positions:
                inputs["position_ids"] = torch.arange(seen, seen + len(message), device=group.device)[None]
            seen += len(message)
            hidden = stage.forward(inputs, received)
            self._send(hidden, group.rank + 1)
            self._keep_in_step(cache[self._cache_name], tokens)
        return message

    def _new_cache(self) -> dict[str, Any]:
        return {self._cache_name: self._caches.DynamicCache(config=self._stage.base.config)}

    def _keep_in_step(self, cache: Any, tokens: torch.Tensor) -> None:
        """Give other ranks' layers one number for each token. The model sizes its masks by their length."""
        filler = torch.zeros(1, 1, tokens.shape[1], 1, device=tokens.device)
        for index, layer in enumerate(cache.layers):
            if index not in self._stage.run and isinstance(layer, self._caches.DynamicLayer):
                layer.update(filler, filler)

    def _send(self, hidden: torch.Tensor, rank: int) -> None:
        dist.send(hidden.to("cpu", self._stage.dtype).contiguous(), rank)

    def _take(self, tokens: torch.Tensor, width: int, rank: int) -> torch.Tensor:
        hidden = torch.empty(*tokens.shape, width, dtype=self._stage.dtype)
        dist.recv(hidden, rank)
        return hidden.to(tokens.device)
