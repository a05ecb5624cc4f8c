"""With `--split layers` no two ranks train the same weights, so no gradient is sent."""

import math

from .base import Sync


class Layers(Sync):
    name = "layers"

    def gradient_norm(self) -> float:
        return math.hypot(*(norm for (norm,) in self.group.exchange([self.weights.gradient_norm()])))
