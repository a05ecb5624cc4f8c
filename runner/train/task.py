"""What is trained: a model and its samples, whatever their kind."""

import math
import random
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch

from .errors import UsageError
from .options import Options

_MOST_HELD_OUT = 512

IGNORED = -100
"""A label that adds nothing to the loss."""

Batch = tuple[dict[str, torch.Tensor], torch.Tensor]
"""The model's keyword arguments, and a label for each row of its logits."""

TEXT_READING = " (reading 2)"
"""Ends the fingerprint of text samples. Raise the number when a release makes other samples of the same files."""


@dataclass(frozen=True)
class Samples:
    ids: Sequence[int]
    load: Callable[[list[int]], Batch]
    fingerprint: str
    lengths: Sequence[int] | None = None
    """Tokens in the sample of each id; None for images."""
    targets: Sequence[int] | None = None
    """Labels that count in the sample of each id; None where there is one."""
    stops: Collection[int] = ()
    """The tokens that end a text or an answer in these samples."""
    read_ahead: Callable[[list[int]], None] | None = None
    """Starts to load these samples in the background. None where loading takes no time."""

    def weight(self, ids: Sequence[int]) -> int:
        return len(ids) if self.targets is None else sum(self.targets[each] for each in ids)

    def costs(self, ids: Sequence[int]) -> list[int]:
        return [1] * len(ids) if self.lengths is None else [self.lengths[each] for each in ids]

    def only(self, ids: Sequence[int]) -> "Samples":
        return replace(self, ids=ids)


@dataclass
class Totals:
    loss: float = 0.0
    correct: float = 0.0
    data_seconds: float = 0.0
    idle_seconds: float = 0.0
    """Spent waiting for other ranks in mid-batch, as the ranks of a split model do."""


class PassRunner(Protocol):
    """Runs samples through a model, whole or split. A result of None means that memory ran out."""

    size: int

    def train(
        self, samples: Samples, ids: list[int], factor: float, before_last: Callable[[], None]
    ) -> Totals | None: ...

    def evaluate(self, samples: Samples, ids: list[int]) -> Totals | None: ...


@dataclass(frozen=True)
class Split:
    """What differs when each rank holds a part of the model."""

    runs: list[range]
    """Each rank's layers."""
    passes: PassRunner
    export: Callable[[Path, Path], None]
    """Writes the final model from a checkpoint, as no rank has all of it."""


@dataclass(frozen=True)
class Task:
    model: torch.nn.Module
    identity: str
    """Tells this model from others, wherever its files lie."""
    train: Samples
    held_out: Samples
    export: Callable[[Path], None] | None
    """Writes the final model. None for a split one."""
    split: Split | None = None
    pass_size: int | None = None
    """The most samples that are known to fit in a pass."""


def hold_out(samples: Samples, separate: Samples | None, options: Options) -> tuple[Samples, Samples]:
    """Training and held-out samples. The choice ignores --seed, so that runs can be compared."""
    chooser, wanted = random.Random(0), options.eval_samples
    if separate is not None:
        usual = len(separate.ids) if options.eval_dataset else _MOST_HELD_OUT
        count = min(len(separate.ids), usual if wanted is None else wanted)
        return samples, separate.only(chooser.sample(separate.ids, count))
    count = min(_MOST_HELD_OUT, len(samples.ids) // 20) if wanted is None else wanted
    if count >= len(samples.ids):
        raise UsageError(f"--eval-samples {count} leaves none of the {len(samples.ids)} samples to train on.")
    held = chooser.sample(samples.ids, count)
    taken = set(held)
    return samples.only(array("i", (each for each in samples.ids if each not in taken))), samples.only(held)


class Course:
    """The samples and the learning rate of every step, which depend on nothing but the flags."""

    def __init__(self, options: Options, ids: Sequence[int]) -> None:
        self._options = options
        self._ids = ids
        self._epoch = -1
        self._order = array("i")
        self.steps = options.max_steps or math.ceil(options.epochs * len(ids) / options.global_batch_size)

    def batch(self, step: int) -> list[int]:
        """The samples of a step, counted from 1. A batch runs on into the next epoch, so each is full."""
        size = self._options.global_batch_size
        batch: list[int] = []
        while len(batch) < size:
            epoch, start = divmod((step - 1) * size + len(batch), len(self._ids))
            if epoch != self._epoch:
                self._epoch, self._order = epoch, array("i", self._ids)
                random.Random(f"{self._options.seed} {epoch}").shuffle(self._order)
            batch += self._order[start : start + size - len(batch)]
        return batch

    def learning_rate(self, step: int) -> float:
        peak, warmup = self._options.lr, self._options.warmup_steps
        if step <= warmup:
            return peak * step / warmup
        done = (step - 1 - warmup) / max(1, self.steps - warmup)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return peak * left[self._options.schedule]
