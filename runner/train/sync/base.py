"""The points in a step at which a sync mode can act."""

import math

import torch

from ..group import RankGroup
from ..weights import Weights


class Sync:
    """The base of the sync modes, which itself sends nothing. Every rank calls the methods in the same order."""

    name: str
    local = False
    """Each rank follows its own gradient, so that gradient is a mean over the rank's own samples."""
    overlaps = False
    """The gradient is summed in place during the backward pass, and cannot be read until `reduce`."""

    def __init__(self, weights: Weights, group: RankGroup) -> None:
        self.weights = weights
        self.group = group

    def before_last_backward(self) -> None:
        """Gradients that the next backward pass finishes are final."""

    def after_passes(self) -> None:
        """This rank has nothing more to add, whether or not its passes succeeded."""

    def discard(self) -> None:
        """The step will be taken again."""

    def reduce(self, scale: float) -> None:
        """Make the gradient the one to follow. It is, and stays, `scale` times too large."""

    def gradient_norm(self) -> float:
        """Of the whole model's gradient, after `reduce`."""
        return self.weights.gradient_norm()

    def after_update(self, step: int, weight: int) -> None:
        """The optimizer has stepped, and this rank's samples had `weight` labels."""

    @property
    def aligned(self) -> bool:
        """Whether all ranks hold the same weights now."""
        return True

    def align(self) -> None:
        """Make all ranks hold the same weights."""

    def restart(self) -> None:
        """The weights were replaced."""

    def state(self) -> dict[str, torch.Tensor]:
        """Live tensors for the checkpoint."""
        return {}

    def bytes_per_step(self) -> float:
        """The size of what is all-reduced, averaged over steps."""
        raise NotImplementedError


class Layers(Sync):
    """With `--split layers` no two ranks train the same weights, so no gradient is sent."""

    name = "layers"

    def gradient_norm(self) -> float:
        return math.hypot(*(norm for (norm,) in self.group.exchange([self.weights.gradient_norm()])))
