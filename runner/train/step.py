"""One training step over all ranks."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..rank.balancer import Balancer, longest_first
from . import hardware
from .errors import TrainError
from .events import Stop
from .group import RankGroup
from .options import Options
from .passes import TOO_LARGE, Passes, evaluate
from .sync.base import Sync
from .task import Course, Task, Totals

_FIRST_SCALE = 2.0**12
_STEPS_TO_DOUBLE_SCALE = 1000


class Report(NamedTuple):
    """What each rank tells all the others, once a step. Flags are 0 or 1."""

    loss: float
    data_seconds: float
    compute_seconds: float
    update_seconds: float
    """Since the previous gradient arrived: clipping, the optimizer and logging."""
    idle_seconds: float
    peak_memory: float
    weight_bytes: float
    pass_size: float
    out_of_memory: float
    overflowed: float
    stop: float
    save: float

    @property
    def busy_seconds(self) -> float:
        return self.update_seconds + self.data_seconds + self.compute_seconds


@dataclass(frozen=True)
class StepResult:
    step: int
    loss: float
    learning_rate: float
    gradient_norm: float
    tokens: int | None
    seconds: float
    sync: str
    sync_seconds: float
    samples: int
    counts: list[int]
    reports: list[Report]
    layers: list[range] | None
    """Each rank's, where the model is split. Then every rank sees every sample."""

    @property
    def shares(self) -> list[float]:
        parts = self.counts if self.layers is None else [len(run) for run in self.layers]
        return [part / sum(parts) for part in parts]

    @property
    def waiting_seconds(self) -> list[float]:
        slowest = max(report.busy_seconds + report.idle_seconds for report in self.reports)
        return [slowest - report.busy_seconds for report in self.reports]


class Stepper:
    """Takes training steps, and evaluates.

    Each rank's loss is a sum, divided by the labels in the whole batch. So gradients add up, and any split over
    ranks and passes gives the gradient of one process.
    """

    def __init__(self, options: Options, task: Task, sync: Sync, group: RankGroup, stop: Stop) -> None:
        self.course = Course(options, task.train.ids)
        self.sync = sync
        self._options = options
        self._task = task
        self._group = group
        self._stop = stop
        self._weights = sync.weights
        self._balancer = Balancer(group.size, options.balance)
        free = hardware.free_memory(group.device)
        size = hardware.first_pass_size(options.batch_size, free, group.gather(free))
        size = min(size, task.pass_size or size)
        self.passes = task.split.passes if task.split else Passes(task.model, group, size)
        self._weight_bytes = sum(each.numel() * each.element_size() for each in task.model.parameters())
        self._loss_scale = _FIRST_SCALE
        self._previous_end = self._gradient_arrived = time.perf_counter()

    def restart_clock(self) -> None:
        """Keep a pause, such as for a checkpoint, out of the next step's timings."""
        self._previous_end = self._gradient_arrived = time.perf_counter()

    def take(self, step: int, save_due: bool) -> StepResult:
        # A rank that runs out of memory or overflows fp16 may have sent half a gradient, so all try again.
        while (result := self._attempt(step, save_due)) is None:
            self._gradient_arrived = time.perf_counter()
        if step % _STEPS_TO_DOUBLE_SCALE == 0:
            self._loss_scale = min(2 * self._loss_scale, 2.0**16)
        return result

    def _attempt(self, step: int, save_due: bool) -> StepResult | None:
        samples, weights, sync = self._task.train, self._weights, self.sync
        batch = self.course.batch(step)
        costs = samples.costs(batch)
        parts = self._share_out(batch, costs)
        own = parts[self._group.rank]
        if samples.read_ahead:
            # The next step's shares may yet shift. Then the few samples that it gains are loaded in their turn.
            coming = self.course.batch(step + 1)
            samples.read_ahead(own + self._share_out(coming, samples.costs(coming))[self._group.rank])
        weight, own_weight = samples.weight(batch), samples.weight(own)
        # Scaling keeps small gradients from vanishing in fp16, in the passes and on the wire alike.
        scale = self._loss_scale if "fp16" in (self._group.precision, sync.name) else 1.0

        self._seed(step)
        report = self._work(own, scale / max(1, own_weight if sync.local else weight), save_due)
        reports = [Report(*row) for row in self._group.exchange(report)]
        all_arrived = time.perf_counter()
        loss = sum(each.loss for each in reports) / weight
        if not math.isfinite(loss) or any(each.out_of_memory or each.overflowed for each in reports):
            sync.discard()
            self._prepare_retry(step, loss, reports, scale)
            return None
        sync.reduce(scale)
        hardware.wait_for_device(weights.device)
        self._gradient_arrived = time.perf_counter()
        sync_seconds = self._gradient_arrived - all_arrived

        norm = sync.gradient_norm() / scale
        if not math.isfinite(norm):
            self._lower_scale(step, scale)
            return None
        clip = self._options.clip
        factor = (clip / norm if 0 < clip < norm else 1.0) / scale
        if factor != 1:
            weights.gradient.mul_(factor)
        learning_rate = self.course.learning_rate(step)
        weights.update(learning_rate)
        hardware.wait_for_device(weights.device)
        updated = time.perf_counter()
        sync.after_update(step, own_weight)
        end = time.perf_counter()
        self._gradient_arrived += end - updated

        self._balancer.observe(
            [sum(samples.costs(part)) for part in parts],
            [each.data_seconds + each.compute_seconds for each in reports],
            [each.update_seconds for each in reports],
        )
        seconds, self._previous_end = end - self._previous_end, end
        return StepResult(
            step=step,
            loss=loss,
            learning_rate=learning_rate,
            gradient_norm=norm,
            tokens=None if samples.lengths is None else sum(costs),
            seconds=seconds,
            sync=sync.name,
            sync_seconds=sync_seconds + end - updated,
            samples=len(batch),
            counts=[len(part) for part in parts],
            reports=reports,
            layers=self._task.split.runs if self._task.split else None,
        )

    def _share_out(self, ids: Sequence[int], costs: list[int]) -> list[list[int]]:
        if self._task.split:
            return [longest_first(ids, costs)] * self._group.size
        return self._balancer.split(ids, costs)

    def _seed(self, step: int) -> None:
        """Seed torch for this step, so that dropout repeats after a resume with no generator state to save."""
        seed = hash((self._options.seed, step, self._group.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self._group.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _work(self, ids: list[int], factor: float, save_due: bool) -> Report:
        self._weights.gradient.zero_()
        start = time.perf_counter()
        outcome = self.passes.train(self._task.train, ids, factor, self.sync.before_last_backward)
        self.sync.after_passes()
        overflowed = not self.sync.overlaps and not math.isfinite(self._weights.gradient_norm())
        hardware.wait_for_device(self._weights.device)
        totals = outcome or Totals()
        return Report(
            loss=totals.loss,
            data_seconds=totals.data_seconds,
            compute_seconds=time.perf_counter() - start - totals.data_seconds - totals.idle_seconds,
            update_seconds=start - self._gradient_arrived,
            idle_seconds=totals.idle_seconds,
            peak_memory=hardware.peak_memory(self._group.device),
            weight_bytes=self._weight_bytes,
            pass_size=self.passes.size,
            out_of_memory=outcome is None,
            overflowed=overflowed,
            stop=self._stop.requested,
            save=save_due,
        )

    def _prepare_retry(self, step: int, loss: float, reports: list[Report], scale: float) -> None:
        if not math.isfinite(loss):
            raise diverged(f"The loss is {loss} at step {step}")
        for rank, report in enumerate(reports):
            if not report.pass_size:
                raise TrainError(f"{'A rank' if self._task.split else f'Rank {rank}'} {TOO_LARGE}")
        if any(report.overflowed for report in reports):
            self._lower_scale(step, scale)

    def _lower_scale(self, step: int, scale: float) -> None:
        if "fp16" not in (self._group.precision, self.sync.name) or scale < 2**-8:
            raise diverged(f"The gradient is not finite at step {step}")
        self._loss_scale = scale / 4

    def evaluate(self) -> tuple[float, float]:
        """The held-out loss and accuracy, for each label."""
        samples = self._task.held_out
        own = self._share_out(samples.ids, samples.costs(samples.ids))[self._group.rank]
        return evaluate(self.passes, samples, own, self._group)


def diverged(what: str) -> TrainError:
    return TrainError(
        f"{what}, so training stopped and left its checkpoints as they were. "
        "Try a lower --lr or a higher --precision, with a new --output."
    )
