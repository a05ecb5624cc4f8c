"""This rank's forward and backward passes, which shrink when memory runs out."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from . import hardware
from .events import warn
from .group import RankGroup
from .task import IGNORED, Samples, Totals

TOO_LARGE = (
    "runs out of memory with one sample in a pass. Try --gradient-checkpointing, --lora, --load-in-4bit, "
    "--split layers, a smaller --seq-len or --image-size, or leave that node out."
)


def in_parts(ids: list[int], most: int) -> list[list[int]]:
    """As few parts as can be, of nearly equal size."""
    count = math.ceil(len(ids) / most)
    return [ids[len(ids) * index // count : len(ids) * (index + 1) // count] for index in range(count)]


def summed_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="sum")


class Passes:
    def __init__(self, model: torch.nn.Module, group: RankGroup, size: int) -> None:
        self.size = size
        """The most samples in a pass. It is 0 once even one did not fit."""
        self._model = model.train()
        self._group = group
        self._norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]

    def train(self, samples: Samples, ids: list[int], factor: float, before_last: Callable[[], None]) -> Totals | None:
        """Add the gradient of `factor` times the summed loss. None means that memory ran out on the way."""

        def backward(_: torch.Tensor, __: torch.Tensor, loss: torch.Tensor, last: bool) -> None:
            if last:
                before_last()
            (loss * factor).backward()

        return self._run(samples, ids, backward)

    def evaluate(self, samples: Samples, ids: list[int]) -> Totals | None:
        """The summed loss and right answers. None means that not even one sample fits in memory."""
        correct: list[torch.Tensor] = []

        def count(logits: torch.Tensor, labels: torch.Tensor, _: torch.Tensor, __: bool) -> None:
            correct.append((logits.argmax(-1) == labels).sum())

        self._model.eval()
        totals = None
        with torch.no_grad():
            while totals is None and self.size:
                correct.clear()
                totals = self._run(samples, ids, count)
        self._model.train()
        if totals:
            totals.correct = float(sum(correct))
        return totals

    def _run(
        self, samples: Samples, ids: list[int], use: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, bool], None]
    ) -> Totals | None:
        device, precision = self._group.device, self._group.precision
        totals = Totals()

        def one_pass(part: list[int], last: bool) -> torch.Tensor:
            start = time.perf_counter()
            inputs, labels = samples.load(part)
            totals.data_seconds += time.perf_counter() - start
            inputs, labels = {name: each.to(device) for name, each in inputs.items()}, labels.to(device)
            with self._norms_for(len(part)), hardware.autocast(device, precision):
                output = self._model(**inputs)
            logits, labels = getattr(output, "logits", output).flatten(0, -2), labels.flatten()
            loss = summed_loss(logits, labels)
            use(logits, labels, loss, last)
            return loss.detach()

        parts = in_parts(ids, self.size)
        try:
            losses = [one_pass(part, part is parts[-1]) for part in parts]
            totals.loss = sum(map(float, losses))
            return totals
        except (RuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback keeps the activations alive.
        self._shrink(max(map(len, parts)))
        return None

    def _shrink(self, failed: int) -> None:
        self.size = failed // 2
        gc.collect()
        torch.cuda.empty_cache()
        if self.size:
            warn(f"rank {self._group.rank} had no room for {failed} samples a pass; now it takes {self.size}")

    @contextmanager
    def _norms_for(self, count: int) -> Iterator[None]:
        """Make batch norm use its running statistics in a pass of one sample, from which it can take none."""
        paused = [norm for norm in self._norms if norm.training] if count == 1 else []
        for norm in paused:
            norm.eval()
        try:
            yield
        finally:
            for norm in paused:
                norm.train()
