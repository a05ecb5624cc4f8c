"""Sum the whole gradient, in fp32 or fp16, while the backward pass still runs.

DistributedDataParallel is not used: it cannot survive one rank running out of memory in mid-pass or having no
samples, and older versions send the frozen weights when they start.
"""

from collections.abc import Callable
from functools import partial

import torch

from ..group import RankGroup
from ..weights import Weights
from .base import Sync

_SMALLEST_BUCKET = 2**20
_MOST_BUCKETS = 64


class Dense(Sync):
    overlaps = True

    def __init__(self, weights: Weights, group: RankGroup, half: bool) -> None:
        super().__init__(weights, group)
        self.half = half
        self._members: list[int] = []
        self._missing: list[int] = []
        self._sent: list[tuple[torch.Tensor, Callable[[], object]]] = []
        enough = max(_SMALLEST_BUCKET, len(weights.gradient) // _MOST_BUCKETS)
        sizes: list[int] = []
        for parameter in weights.parameters:
            if not sizes or sizes[-1] >= enough:
                sizes.append(0)
                self._members.append(0)
            sizes[-1] += parameter.numel()
            self._members[-1] += 1
            parameter.register_post_accumulate_grad_hook(partial(self._finished, len(sizes) - 1))
        self._buckets = weights.gradient.split(sizes)

    @property
    def name(self) -> str:  # type: ignore[override]
        return "fp16" if self.half else "full"

    def before_last_backward(self) -> None:
        self._missing = list(self._members)

    def _finished(self, bucket: int, _: torch.Tensor) -> None:
        if self._missing:
            self._missing[bucket] -= 1
            # Strictly in order, since collectives are matched by their order.
            while len(self._sent) < len(self._buckets) and not self._missing[len(self._sent)]:
                self.send_next()

    def send_next(self) -> None:
        dtype = torch.float16 if self.half else torch.float32
        wire = self._buckets[len(self._sent)].to(self.group.wire_device, dtype)
        self._sent.append((wire, self.group.start_sum(wire)))

    def after_passes(self) -> None:
        self._missing = []
        while len(self._sent) < len(self._buckets):
            self.send_next()

    def discard(self) -> None:
        self.reduce(1.0)

    def reduce(self, scale: float) -> None:
        for bucket, (wire, wait) in zip(self._buckets, self._sent, strict=True):
            wait()
            if wire is not bucket:
                bucket.copy_(wire)
        self._sent = []

    def bytes_per_step(self) -> float:
        return len(self.weights.gradient) * (2 if self.half else 4)
