"""`--sync auto`: measure the link and the step, then choose between full and fp16."""

import statistics
import time
from dataclasses import dataclass

import torch

from .. import hardware
from ..options import Options
from .dense import Dense

_WARM_UP_STEPS = 2
_TIMED_STEPS = 3
_PROBE_NUMBERS = 2**20
# fp16 rounds the gradient, so it has to earn its place.
_WORTH_ROUNDING = 1.1
_WORTH_RECOMMENDING = 1.5


@dataclass(frozen=True)
class Measured:
    """Seconds, except for the size."""

    gradient_bytes: int
    step: float
    exposed: float
    """The part of the step in which every rank waited for the network."""
    full: float
    fp16: float
    """One all-reduce of the whole gradient by itself, conversion included."""


def choose(measured: Measured, diloco_steps: int) -> tuple[bool, list[str]]:
    """Whether to use fp16, and the lines that say why."""
    work = measured.step - measured.exposed
    exposed_in_fp16 = max(0.0, measured.exposed - measured.full + measured.fp16)
    gain = measured.step / (work + exposed_in_fp16)
    half = gain >= _WORTH_ROUNDING
    verdict = f"fp16 should be {gain:.1f}x as fast" if half else "fp16 would gain less than 10%"
    lines = [
        f"sync auto chose {'fp16' if half else 'full'}: {measured.gradient_bytes / 1e6:.1f} MB of gradients "
        f"sum at {measured.gradient_bytes / measured.full / 1e6:.1f} MB/s, which holds up "
        f"{measured.exposed / measured.step:.0%} of the time, and {verdict}"
    ]
    further = (work + exposed_in_fp16 if half else measured.step) / (work + measured.full / diloco_steps)
    if further >= _WORTH_RECOMMENDING:
        lines.append(
            f"the link is the limit: --sync diloco should be about {further:.1f}x as fast again, and --sync "
            "powersgd nearly so. Both change what is learnt, so compare the held-out loss"
        )
    return half, lines


class Chooser:
    """Watches the first steps, which run in full."""

    def __init__(self, sync: Dense, options: Options) -> None:
        self._sync = sync
        self._diloco_steps = options.diloco_steps
        self._steps: list[tuple[float, float]] = []

    def observe(self, seconds: float, exposed: float) -> bool:
        """Returns True once it has chosen."""
        self._steps.append((seconds, exposed))
        if len(self._steps) < _WARM_UP_STEPS + _TIMED_STEPS:
            return False
        group = self._sync.group
        own = [statistics.median(column) for column in zip(*self._steps[_WARM_UP_STEPS:], strict=True)]
        rows = group.exchange([*own, self._probe(torch.float32), self._probe(torch.float16)])
        figures = [statistics.median(column) for column in zip(*rows, strict=True)]
        measured = Measured(4 * len(self._sync.weights.gradient), *figures)
        self._sync.half, lines = choose(measured, self._diloco_steps)
        for line in lines:
            group.say(line)
        return True

    def _probe(self, dtype: torch.dtype) -> float:
        group, gradient = self._sync.group, self._sync.weights.gradient
        # The gradient's memory is free between steps.
        part = gradient[:_PROBE_NUMBERS].zero_()
        times = []
        for _ in range(2):
            group.barrier()
            start = time.perf_counter()
            wire = part.to(group.wire_device, dtype)
            group.start_sum(wire)()
            part.copy_(wire)
            hardware.wait_for_device(group.device)
            times.append(time.perf_counter() - start)
        return min(times) * len(gradient) / len(part)
