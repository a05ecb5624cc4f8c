"""`--sync powersgd`: sends a sketch of the gradient, in two all-reduces a step whatever the model."""

import torch

from ...rank.hooks.sketch import Sketch
from ..group import RankGroup
from ..weights import Weights
from .base import Sync


class PowerSGD(Sync):
    name = "powersgd"

    def __init__(self, weights: Weights, group: RankGroup, rank: int) -> None:
        super().__init__(weights, group)
        self._gradients = weights.views(weights.gradient)
        self._sketch = Sketch(self._gradients, rank, group.sum)

    def reduce(self, scale: float) -> None:
        self._sketch.sum(self._gradients, scale)

    def state(self) -> dict[str, torch.Tensor]:
        """What the sketches have missed differs by rank, so a checkpoint leaves it out."""
        right = self._sketch.second
        return {f"powersgd/right-{len(right)}": right} if len(right) else {}

    def bytes_per_step(self) -> float:
        return self._sketch.first.nbytes + self._sketch.second.nbytes
