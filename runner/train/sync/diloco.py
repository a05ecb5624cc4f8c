"""DiLoCo (Douillard et al., 2023): ranks train alone for some steps, then merge how far they moved."""

import torch

from ..group import RankGroup
from ..weights import Weights
from .base import Sync

_OUTER_RATE = 0.7
_OUTER_MOMENTUM = 0.5


class DiLoCo(Sync):
    name = "diloco"
    local = True

    def __init__(self, weights: Weights, group: RankGroup, every: int) -> None:
        super().__init__(weights, group)
        self._every = every
        # In main memory: they are read once a round, and a small card has no room for two more models.
        self._anchor = torch.zeros(len(weights.gradient))
        self._momentum = torch.zeros_like(self._anchor)
        self._steps = 0
        self._weight = 0
        self.restart()

    def restart(self) -> None:
        for anchor, parameter in zip(self.weights.views(self._anchor), self.weights.parameters, strict=True):
            anchor.copy_(parameter.detach())

    def after_update(self, step: int, weight: int) -> None:
        self._steps += 1
        self._weight += weight
        if step % self._every == 0:
            self.align()

    @property
    def aligned(self) -> bool:
        return self._steps == 0

    def align(self) -> None:
        if self.aligned:
            return
        weights = self.weights
        share = self._weight / sum(weight for (weight,) in self.group.exchange([self._weight]))
        # The gradient's memory is free between steps.
        moved = weights.gradient.copy_(self._anchor)
        for part, parameter in zip(weights.views(moved), weights.parameters, strict=True):
            part.sub_(parameter.detach())
        self.group.sum(moved.mul_(share))
        moved = moved.cpu()
        # A round cut short by a stop gets only its part of the momentum's push.
        whole = min(1.0, self._steps / self._every)
        self._momentum.mul_(_OUTER_MOMENTUM**whole).add_(moved)
        self._anchor.sub_(moved.add_(self._momentum, alpha=_OUTER_MOMENTUM * whole), alpha=_OUTER_RATE)
        for anchor, parameter in zip(weights.views(self._anchor), weights.parameters, strict=True):
            parameter.detach().copy_(anchor)
        self._steps = self._weight = 0

    def state(self) -> dict[str, torch.Tensor]:
        return {"diloco/momentum": self._momentum}

    def bytes_per_step(self) -> float:
        return 4 * len(self._anchor) / self._every
