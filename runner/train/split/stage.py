"""One rank's part of a model, run by the model's own `forward`.

Stand-ins take the place of what other ranks hold. Those before this rank's layers hand on the hidden states that it
received, and the first one after them leaves `forward` with the result. So no family of models needs code of its own.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch

from .. import hardware
from ..errors import first_line
from ..group import RankGroup
from ..model_source import ModelSource, weight_signs
from .outline import Outline, cannot_split


class _Finished(Exception):
    """Carries the hidden states out of `forward`."""


class _StandIn(torch.nn.Module):
    def __init__(self, replaced: torch.nn.Module, act: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self._act = act
        # Models read such things as a layer's kind of attention.
        vars(self).update({name: value for name, value in vars(replaced).items() if isinstance(value, str | int)})

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        return self._act(hidden_states)


class Stage:
    def __init__(self, source: ModelSource, outline: Outline, run: range, group: RankGroup) -> None:
        self.outline = outline
        self.is_first, self.is_last = run.start == 0, run.stop == len(outline.layers)
        self.dtype = source.dtype(group.precision)
        self.run, self._group = run, group
        self._foreign = [path for path in outline.parts if path not in outline.held(run)]
        self._received = torch.empty(0)
        self._layers_return_tuples = False
        skeleton = source.skeleton()
        self.base = self._load(source, skeleton)
        self.signs = weight_signs(self.base)
        source.prepare_for_training(self.base)
        self.model = self._with_adapters(source, skeleton)
        held = {each for path in outline.held(run) for each in self.base.get_submodule(path).parameters()}
        self.common = {name: each for name, each in self.model.named_parameters() if each not in held}
        """What is not dealt out, such as the last norm. Every rank has it, and at most one uses it."""

    def __call__(self, inputs: dict[str, torch.Tensor], received: torch.Tensor | None) -> torch.Tensor:
        """`forward`, in the run's precision."""
        with hardware.autocast(self._group.device, self._group.precision):
            return self.forward(inputs, received)

    def receive(self, hidden: torch.Tensor) -> None:
        """Take in what the rank before has sent, for the model's next forward pass."""
        self._received = hidden

    def forward(self, inputs: dict[str, Any], received: torch.Tensor | None) -> torch.Tensor:
        """The hidden states after this rank's layers or, on the last rank, the logits.

        The first rank receives nothing, or the embedded tokens if the last rank holds the embedding.
        """
        if received is not None:
            self.receive(received)
        try:
            logits: torch.Tensor = self.model(**inputs).logits
            return logits
        except _Finished as finished:
            hidden: torch.Tensor = finished.args[0]
            return hidden.to(self.dtype)
        finally:
            self._received = torch.empty(0)

    def _load(self, source: ModelSource, skeleton: Any) -> Any:
        """Load this rank's part. transformers reads only those weights for which the model has a place."""
        if source.from_scratch:
            model = source.with_random_weights()
            self._put_stand_ins(model)
            return model.to(self._group.device)
        whole = type(skeleton)

        def build(model: Any, config: Any, **settings: Any) -> None:
            whole.__init__(model, config, **settings)
            self._put_stand_ins(model)

        # transformers decides some things by a model's class name and module, so these stay.
        members = {"__init__": build, "__module__": whole.__module__, "_keys_to_ignore_on_load_unexpected": ["."]}
        config = copy.deepcopy(skeleton.config)
        if not self.is_last:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return source.pretrained(self._group, type(whole.__name__, (whole,), members), config=config)

    def _put_stand_ins(self, model: Any) -> None:
        earlier = self.outline.layers[: self.run.start]
        for path in self._foreign:
            act = self._embed if path == self.outline.embedding else self._hand_on if path in earlier else self._finish
            model.set_submodule(path, _StandIn(model.get_submodule(path), act))

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.is_first:
            return self._received
        # Nothing may depend on these values, and `try_out` sees it if something does.
        return self._received.new_full((*tokens.shape, self.outline.embedding_width), math.nan)

    def _hand_on(self, _: torch.Tensor) -> Any:
        return (self._received, None, None) if self._layers_return_tuples else self._received

    def _finish(self, hidden: torch.Tensor) -> None:
        raise _Finished(hidden)

    def _with_adapters(self, source: ModelSource, skeleton: Any) -> Any:
        """Adapt the other ranks' layers too, for a moment, so that ours draw the random numbers of a whole model."""
        stand_ins = {path: self.base.get_submodule(path) for path in self._foreign}
        for path in stand_ins:
            self.base.set_submodule(path, skeleton.get_submodule(path))

        def put_back() -> None:
            for path, stand_in in stand_ins.items():
                self.base.set_submodule(path, stand_in)

        return source.with_adapters(self.base, before_loading=put_back)

    def try_out(self) -> list[str]:
        """Refuse a model that does not run in stages. Returns the trained `common` parameters that this one uses."""
        reasons = []
        for self._layers_return_tuples in (False, True):
            try:
                output = self._trial_pass()
            except Exception as error:
                if hardware.is_out_of_memory(error):
                    raise
                reasons.append(f"a part of it does not run alone ({first_line(error)})")
                continue
            if output is not None:
                trained = {name: each for name, each in self.common.items() if each.requires_grad}
                gradients = torch.autograd.grad(output.sum(), [*trained.values()], allow_unused=True) if trained else ()
                return [name for name, gradient in zip(trained, gradients, strict=True) if gradient is not None]
        raise cannot_split(self.base, [*reasons, "its layers need more from one another than hidden states"][0])

    def _trial_pass(self) -> torch.Tensor | None:
        tokens = torch.ones(2, 4, dtype=torch.long, device=self._group.device)
        width = self.outline.embedding_width if self.is_first else self.outline.width
        received = torch.rand(2, 4, width, dtype=self.dtype, device=tokens.device)
        entered: list[torch.Tensor] = []
        layer = self.base.get_submodule(self.outline.layers[self.run.start])
        with layer.register_forward_pre_hook(
            lambda _, arguments, named: entered.append(arguments[0] if arguments else named["hidden_states"]),
            with_kwargs=True,
        ):
            output = self({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, received)
        intact = self.is_first or entered[0] is received
        fits = self.is_last or output.shape == (2, 4, self.outline.width)
        return output if intact and fits and output.isfinite().all() else None
