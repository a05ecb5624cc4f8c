"""The events in which a rank reports on its training. The keeper stores them, and the operator reads them back.

They are stored, so fields may only be added. This module needs no torch.
"""

import math
import os
import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .events import tell

Program = Literal["script", "transformers", "built-in", "unknown"]
Fix = Literal["workers", "balance", "fp16", "accumulation", "fewer-nodes", "unknown"]

_BLOCK_STEPS = 32
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 1.0, 10.0
_INTERVALS_IN_AGE = 100
_REPORTS_A_SECOND = 32
"""From all ranks together, so that the operator can keep up with a large cluster."""


class StepTimes(NamedTuple):
    """The seconds of one step on one rank. None was not measured. What the parts leave of `seconds` is other work."""

    step: int
    samples: int
    """The rank's share of the work: passes in a script, samples or layers in the built-in trainer."""
    seconds: float
    data: float | None
    passes: float | None
    update: float
    sync: float | None
    """From the end of the backward pass until the gradient was summed. It includes waiting for slower ranks."""
    waiting: float
    """For other ranks, anywhere else in the step."""

    @property
    def busy(self) -> float:
        return max(0.0, self.seconds - (self.sync or 0) - self.waiting)


@dataclass(frozen=True)
class Setup:
    """What the advice needs to know of a rank. `fixes` are the changes that are open to its program."""

    world: int
    program: Program = "script"
    fixes: tuple[Fix, ...] = ()
    loader_workers: int = 0
    cores: int = 1


@dataclass(frozen=True)
class StepsEvent:
    """The number of the rank's newest step, and the `StepTimes` of the steps that it has timed since it last told."""

    step: int
    setup: Setup
    times: tuple[tuple[int, int, float, float | None, float | None, float, float | None, float], ...] = ()


@dataclass(frozen=True)
class ProgressEvent:
    """The built-in trainer's figures. `speed` is how many of `unit` it does in a second."""

    step: int
    steps: int
    loss: float | None = None
    speed: float | None = None
    unit: str = "samples"
    metrics: dict[str, float] = field(default_factory=dict)


def send(name: str, event: StepsEvent | ProgressEvent) -> None:
    """Tell the keeper, if there is one."""
    if path := os.environ.get("RANKDECK_EVENTS"):
        tell(path, name, **{key: vars(each) if isinstance(each, Setup) else each for key, each in vars(event).items()})


class StepReporter:
    """Decides which steps are worth timing, and sends their times in batches.

    The operator compares the same step on every rank. So quick steps are sampled in blocks that are chosen by their
    numbers: every second block, or every fourth, and so on. Ranks that choose differently still have blocks in common.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._unsent: list[StepTimes] = []
        self._began = self._sent_at = time.monotonic()
        self._step = self._sent_step = 0
        self._stride = 1
        self._interval = _SHORTEST_INTERVAL

    def wants(self, step: int) -> bool:
        return step // _BLOCK_STEPS % self._stride == 0

    def add(self, times: StepTimes) -> None:
        if self.wants(times.step):
            self._unsent.append(times)
            if len(self._unsent) >= _BLOCK_STEPS:
                self.flush()

    def stepped(self, step: int) -> None:
        self._step = step
        if time.monotonic() - self._sent_at >= self._interval:
            self.flush()

    def flush(self) -> None:
        if self._step == self._sent_step and not self._unsent:
            return
        now = time.monotonic()
        # An old run reports less often, so that days of it stay small.
        by_age = min(_LONGEST_INTERVAL, (now - self._began) / _INTERVALS_IN_AGE)
        self._interval = max(_SHORTEST_INTERVAL, by_age, self.setup.world / _REPORTS_A_SECOND)
        if self._unsent:
            block_seconds = _BLOCK_STEPS * sum(each.seconds for each in self._unsent) / len(self._unsent)
            self._stride = 2 ** max(0, math.ceil(math.log2(2 * self._interval / max(block_seconds, 1e-6))))
        rounded = [[value and round(value, 5) for value in times] for times in self._unsent]
        send("times", StepsEvent(self._step, self.setup, tuple(StepTimes._make(row) for row in rounded)))
        self._unsent, self._sent_at, self._sent_step = [], now, self._step
