"""Step, loss and throughput, from the ranks' events and from what a script prints anyway.

What is not clear is left unknown.
"""

import collections
import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..agent.base import codec
from ..rank.reports import ProgressEvent, StepsEvent
from . import progress_lines
from .logs import LogLine
from .progress_lines import Loss, LossKind, Place
from .timing import Profile, StepHistory

MAX_POINTS = 1000
KEPT_ATTEMPTS = 3

_SOURCE_LINE = re.compile(r"(?:\[rank\d+\]: )? {4,}[\w.\[\], ]+ = ")
# A script's settings, and the Trainer's closing summary with its mean loss of the whole run.
_NO_READING = re.compile(r"(?:namespace|arguments|config)\(|\b(?:args|config|hparams)\s*[:=]|train_runtime")
_EPOCH = re.compile(r"epoch\W{0,4}(\d{1,9}(?:\.\d+)?)?")
_TRAINING_BAR = re.compile(r"\s*(?:train|epoch|step|iter)")
_UNNAMED_BAR = re.compile(r"\s*\d+%\|")
_SPEED = re.compile(r"(?<![\w.,])(\d[\d,]{0,15}(?:\.\d+)?) ?(tokens|samples|images)/s")
# A bound keeps the patterns quick on any input.
_LONGEST = 8000
_SHORTEST_SILENCE = 15.0
_SKIMMED, _FLOOD_GAP = 10, 0.001


@dataclass
class Curve:
    """A plot's points: at most MAX_POINTS, evenly thinned. The newest point is always the last."""

    points: list[tuple[float, float]] = field(default_factory=list)
    _stride: int = 1
    _count: int = 0

    def add(self, x: float, y: float) -> None:
        if not math.isfinite(y):
            return
        if self.points and self.points[-1][0] == x:
            self.points[-1] = (x, y)
            return
        if self.points and (self._count - 1) % self._stride:
            self.points.pop()
        self._count += 1
        self.points.append((x, y))
        if len(self.points) > MAX_POINTS:
            self.points, self._stride = self.points[::2], self._stride * 2

    def rewind(self, x: float) -> None:
        self.points = [point for point in self.points if point[0] < x]

    def renumber(self) -> None:
        self.points = [(index, y) for index, (_, y) in enumerate(self.points)]


class TrainingProgress:
    """Feed it a run's lines in order. It listens to the lowest rank that reports.

    The curves' x is the step while `by_step` holds; where steps are missing or start over, it counts readings.
    Where a new attempt repeats steps, `losses` goes on from there, and `earlier` keeps it as it was, by attempt.
    """

    def __init__(self) -> None:
        self.step: int | None = None
        self.steps: int | None = None
        self.loss: float | None = None
        self.unit = "steps"
        self.losses, self.speeds = Curve(), Curve()
        self.earlier: dict[int, Curve] = {}
        self.attempt = 0
        """The attempt that printed the newest loss."""
        self.by_step = True
        self._history = StepHistory()
        self._sends_figures = False
        self._stated_speed: float | None = None
        self._in_epochs = self._spans_epochs = self._resumed = False
        self._epoch: str | None = None
        self._columns: list[str] = []
        self._best_loss = (True, LossKind.PART)
        self._pace: collections.deque[tuple[float, int]] = collections.deque(maxlen=30)
        self._attempt = self._readings = 0
        self._reporter: int | None = None
        self._unnamed_bar: Place | None = None

    @property
    def known_step(self) -> int | None:
        """The step that the script names, or else the count of this attempt's optimizer steps."""
        return self._history.step if self.step is None else self.step

    @property
    def profile(self) -> Profile | None:
        return self._history.profile

    @property
    def speed(self) -> float | None:
        """How many of `unit` are done in a second."""
        return self._steps_a_second() if self.unit == "steps" else self._stated_speed

    @property
    def seconds_left(self) -> float | None:
        pace = self._steps_a_second()
        if not pace or self.step is None or not self.steps or self._in_epochs:
            return None
        return (self.steps - self.step) / pace

    def silence(self, now: float) -> float | None:
        """Seconds since the last news, if that is so much longer than usual that the speed no longer holds."""
        if len(self._pace) < 2:
            return None
        usual = (self._pace[-1][0] - self._pace[0][0]) / (len(self._pace) - 1)
        quiet = now - self._pace[-1][0]
        return quiet if quiet > max(_SHORTEST_SILENCE, 4 * usual) else None

    @property
    def laggard(self) -> tuple[int, float] | None:
        """The rank that the others wait for, and the part of their time that they do."""
        return self.profile and self.profile.timing.laggard

    def skim(self, lines: Sequence[LogLine]) -> None:
        """As `read`, but of a flood of readings only the first few and the last: no plot could show more."""
        before, at = self._readings, 0
        while at < len(lines):
            self.read(lines[at : at + _SKIMMED])
            at += _SKIMMED
            if self._readings - before > 1 and lines[-1].time - lines[0].time < len(lines) * _FLOOD_GAP:
                self.read(line for line in lines[at:-_SKIMMED] if line.is_event)
                at = max(at, len(lines) - _SKIMMED)

    def read(self, lines: Iterable[LogLine]) -> None:
        for line in lines:
            if line.attempt > self._attempt:
                self._begin(line.attempt)
            text, rank = line.text, line.rank or 0
            if line.attempt < self._attempt:
                continue
            if line.is_event:
                # A script can write to the keeper's pipe too.
                with contextlib.suppress(codec.Malformed):
                    self._hear(line)
                continue
            if self._sends_figures or (self._reporter is not None and rank > self._reporter):
                continue
            if len(text) > _LONGEST:
                text = text[:_LONGEST].rpartition(" ")[0]
            if self._read(text.lower(), line.time):
                self._reporter = rank

    def _begin(self, attempt: int) -> None:
        self._attempt, self._resumed = attempt, True
        self._reporter = self._unnamed_bar = self._stated_speed = None
        self._history, self._sends_figures = StepHistory(), False
        self._pace.clear()

    def _hear(self, line: LogLine) -> None:
        fields = codec.decode(dict[str, Any], codec.parse(line.text.encode()))
        if fields.get("event") == "times":
            self._history.add(line.rank or 0, line.node, codec.decode(StepsEvent, fields))
        elif fields.get("event") == "progress":
            figures: ProgressEvent = codec.decode(ProgressEvent, fields)
            # Lines that overtook the first event are taken back, as those of a repeated step would be.
            if not self._sends_figures and not self._resumed:
                self.step = None
                self.losses.rewind(figures.step)
                self.speeds.rewind(figures.step)
                self._pace.clear()
            self._sends_figures = True
            self._advance(figures.step, figures.steps, line.time)
            if figures.loss is not None:
                self.unit, self._stated_speed = figures.unit, figures.speed
                self._record(figures.loss)

    def _read(self, text: str, time: float) -> bool:
        if self._columns:
            text = progress_lines.with_names(text, self._columns)
        if ("loss" not in text and "/" not in text) or _SOURCE_LINE.match(text) or _NO_READING.search(text):
            return False
        loss = progress_lines.find_loss(text) if "loss" in text else None
        if not loss and "loss" in text:
            self._columns = progress_lines.table_columns(text) or self._columns
        if not loss and progress_lines.NOT_TRAINING.search(text):
            return False
        place = self._place(text, loss)
        if loss and not self._is_the_loss(loss, place):
            return False
        if not place and not loss:
            return False
        if place:
            if place is not self._unnamed_bar:
                self._note_epoch(text, place)
            self._advance(place.step, place.steps, time)
        if stated := {unit: number for number, unit in _SPEED.findall(text)}:
            self.unit = "tokens" if "tokens" in stated else next(iter(stated))
            self._stated_speed = float(stated[self.unit].replace(",", ""))
        if loss:
            self._record(loss.value)
        return bool(loss)

    def _place(self, text: str, loss: Loss | None) -> Place | None:
        if bar := progress_lines.find_bar(text):
            if loss or _TRAINING_BAR.match(text):
                return bar
            # A bar without a name may count anything. It is the training's once a loss follows it.
            if _UNNAMED_BAR.match(text) and self.steps in (None, bar.steps):
                self._unnamed_bar = bar
                return bar if self.steps else None
            return None
        step = progress_lines.find_step(text)
        if loss:
            return step or progress_lines.find_fraction(text, loss) or self._unnamed_bar
        return step if step and step.steps and self.loss is not None else None

    def _is_the_loss(self, loss: Loss, place: Place | None) -> bool:
        """Whether no plainer loss has been printed. Beside one, a mean or a loss without a step is a summary."""
        standing = (place is None, loss.kind)
        if standing > self._best_loss or standing == (True, LossKind.PART):
            return False
        self._best_loss = standing
        return True

    def _note_epoch(self, text: str, place: Place) -> None:
        """Decides whether steps count within an epoch: those that follow one do, until seen to go on into the next."""
        if not (epoch := _EPOCH.search(text, 0, place.position)):
            return
        went_on = self._epoch not in (None, epoch[1]) and place.step > (self.step or 0) and self.by_step
        self._spans_epochs |= went_on or "." in (epoch[1] or "") or text.startswith("global", place.position)
        self._in_epochs = not (self._spans_epochs and self.by_step)
        self._epoch = epoch[1]

    def _advance(self, step: int, steps: int | None, time: float) -> None:
        if self._resumed and self.by_step:
            self._keep_repeated(step)
            self.losses.rewind(step)
            self.speeds.rewind(step)
        elif self.step is not None and step < self.step:
            self._count_readings()
            self._in_epochs = True
            self._pace.clear()
        self._resumed = False
        self.step, self.steps = step, steps if steps and steps >= step else None
        if not self._pace or (step > self._pace[-1][1] and time - self._pace[-1][0] >= 1):
            self._pace.append((time, step))

    def _keep_repeated(self, step: int) -> None:
        if self.losses.points and self.losses.points[-1][0] >= step:
            self.earlier.setdefault(self.attempt, Curve(self.losses.points))
            self.earlier = dict(list(self.earlier.items())[-KEPT_ATTEMPTS:])

    def _record(self, loss: float) -> None:
        if self.step is None:
            self._count_readings()
        self.loss, self.attempt = loss, self._attempt
        self._readings += 1
        x = self.step if self.by_step and self.step is not None else self._readings
        self.losses.add(x, loss)
        if self.speed is not None:
            self.speeds.add(x, self.speed)

    def _count_readings(self) -> None:
        if self.by_step:
            self.by_step = False
            for curve in (self.losses, self.speeds, *self.earlier.values()):
                curve.renumber()
            self._readings = len(self.losses.points)

    def _steps_a_second(self) -> float | None:
        if len(self._pace) < 2:
            return None
        (began, first), (ended, last) = self._pace[0], self._pace[-1]
        return (last - first) / (ended - began)
