"""Cross-entropy that never holds a language model's whole logits.

With 150,000 words and 2,048 tokens they take over a gigabyte, and their gradient as much again. So the model is stopped
after its layers, and the rest of it is run on a few labelled positions at a time. That rest is the model's own code,
which may cap or scale the logits, or have an adapter. torch's `linear_cross_entropy` can do none of those.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from .task import IGNORED

SLICE_LOGITS = 20 * 2**20
"""The most logits at a time. A slice is held twice, in fp32."""

Forward = Callable[[dict[str, torch.Tensor]], torch.Tensor]
"""Calls the model with these keyword arguments, and returns its logits."""


@dataclass(frozen=True)
class Score:
    loss: torch.Tensor
    """Summed over the labels."""
    correct: torch.Tensor
    """The number of right answers; counted only when evaluating."""
    objective: torch.Tensor
    """When training, its backward pass completes the gradient of `factor` times the loss."""


class _LayersDone(Exception):
    """Carries the layers' module and its output out of `forward`."""


class _CrossEntropy(torch.autograd.Function):
    """Summed cross-entropy whose gradient takes the place of the log-probabilities. torch's makes two more tensors."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logarithms = logits.log_softmax(-1, dtype=torch.float32)
        context.save_for_backward(logarithms, labels)
        return torch.nn.functional.nll_loss(logarithms, labels, reduction="sum")

    @staticmethod
    def backward(context: Any, factor: torch.Tensor) -> tuple[torch.Tensor, None]:
        logarithms, labels = context.saved_tensors
        gradient = logarithms.exp_()
        gradient[torch.arange(len(labels), device=labels.device), labels] -= 1
        return gradient.mul_(factor), None


class Scorer:
    def __init__(self, model: Any) -> None:
        whole = model.get_base_model() if hasattr(model, "peft_config") else model
        words = getattr(whole.config.get_text_config(), "vocab_size", None) if hasattr(whole, "config") else None
        self._slice = max(1, SLICE_LOGITS // (words or 1))
        # A model of transformers is a head on another such model, which holds the layers.
        inner = [each for each in whole.modules() if each is not whole and hasattr(each, "base_model_prefix")]
        self._bodies = inner if words else []

    def __call__(
        self, forward: Forward, inputs: dict[str, torch.Tensor], labels: torch.Tensor, factor: float | None
    ) -> Score:
        """The loss of a pass. With a `factor`, the head's gradient is begun. `labels` are in main memory."""
        states, head = self._up_to_the_head(forward, inputs)
        (places,) = (labels.flatten() != IGNORED).nonzero(as_tuple=True)
        rows = states.flatten(0, -2).index_select(0, places.to(states.device))
        *earlier, last = zip(
            rows.split(self._slice), labels.flatten()[places].to(rows.device).split(self._slice), strict=True
        )
        total, correct = rows.new_zeros((), dtype=torch.float32), rows.new_zeros((), dtype=torch.long)

        def loss_of(part: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
            logits = head(part)
            if factor is None:
                correct.add_((logits.argmax(-1) == wanted).sum())
            loss: torch.Tensor = _CrossEntropy.apply(logits, wanted)  # type: ignore[no-untyped-call]
            total.add_(loss.detach())
            return loss * (factor or 1.0)

        gradients = []
        for part, wanted in earlier:
            leaf = part.detach().requires_grad_(factor is not None)
            loss = loss_of(leaf, wanted)
            if factor is not None:
                torch.autograd.backward(loss)
                gradients.append(leaf.grad)
        # The last slice waits for the caller's backward pass, since gradients are sent as that pass finishes them.
        objective = loss_of(*last)
        if gradients:
            gradient = torch.cat(gradients)
            objective = objective + (rows[: len(gradient)] * gradient).sum()
        return Score(total, correct, objective)

    def _up_to_the_head(
        self, forward: Forward, inputs: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
        """The hidden states, and what makes logits of some of their rows. A model of another build gives its logits."""
        entered: list[torch.nn.Module] = []

        def leave(module: torch.nn.Module, _: Any, output: Any) -> None:
            if module is entered[0] and getattr(output, "last_hidden_state", None) is not None:
                raise _LayersDone(module, output)

        try:
            with ExitStack() as hooks:
                for each in self._bodies:
                    hooks.enter_context(each.register_forward_pre_hook(lambda module, _: entered.append(module)))
                    hooks.enter_context(each.register_forward_hook(leave))
                return forward(inputs), lambda logits: logits
        except _LayersDone as done:
            body, output = done.args

        def head(rows: torch.Tensor) -> torch.Tensor:
            with _answering(body, replace(output, last_hidden_state=rows[None])):
                return forward({"input_ids": rows.new_zeros((1, len(rows)), dtype=torch.long)})[0]

        return output.last_hidden_state, head


@contextmanager
def _answering(module: torch.nn.Module, output: Any) -> Iterator[None]:
    """Make a module return this output, without computing anything."""
    before = vars(module).get("forward")
    module.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before
