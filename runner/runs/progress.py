"""Step, loss and throughput, read from what a script prints anyway. What is not clear is left unknown."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .logs import LogLine

MAX_POINTS = 1000
HOLDING_UP = 0.10
"""How much longer than the slowest rank the others must wait for it to be named."""

_NUMBER = r"[-+]?(?:\d{1,12}\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?"
_LOSS = re.compile(
    rf"""(?<![\w/.-])(?:train(?:ing)?[_/-])?loss(?:['"]?\s*[:=]\s*['"]?(?:tensor\()?|\s+(?=-?\d+\.\d|nan|inf))"""
    rf"({_NUMBER}|nan|-?inf)(?!\w|\.\d|%)"
)
_NOT_TRAINING = re.compile(r"\b(?:val|valid|validation|validating|eval|evaluation|evaluating|test|best)\b")
_SOURCE_LINE = re.compile(r"(?:\[rank\d+\]: )? {4,}\S.* = ")
_STEP = re.compile(
    r"""\b(?:global_step|step|iter|iteration|batch)['"]?[\s:=#\[]+(\d{1,12})(?:\s*/\s*(\d{1,12}))?(?![\d.]\d)"""
)
_BAR = re.compile(r"\|\s*(\d{1,12})/(\d{1,12}) \[[\d:]+<[\d:?]+,\s*[\d.?]+(?:s/)?(?:it|step|batch)")
_TRAINING_BAR = re.compile(r"\s*(?:train|epoch|step|iter)")
_UNNAMED_BAR = re.compile(r"\s*\d+%\|")
_SPEED = re.compile(r"(?<![\w.,])(\d[\d,]{0,15}(?:\.\d+)?) ?(tokens|samples|images)/s")
_RANKS = re.compile(r"ranks  share((?: \d{1,3}%)+)  waiting((?: \d{1,3}%)+)$")
# Progress lines are short, and a bound keeps the patterns quick on any input.
_LONGEST = 600
_SHORTEST_SILENCE = 15.0
_SKIMMED, _FLOOD_GAP = 10, 0.001


@dataclass
class Curve:
    """At most MAX_POINTS, evenly thinned. The newest point is always the last."""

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
    """

    def __init__(self) -> None:
        self.step: int | None = None
        self.steps: int | None = None
        self.loss: float | None = None
        self.unit = "steps"
        self.losses, self.speeds = Curve(), Curve()
        self.by_step = True
        self.shares: tuple[float, ...] = ()
        self.waiting: tuple[float, ...] = ()
        self._stated_speed: float | None = None
        self._in_epochs = self._resumed = False
        self._pace: collections.deque[tuple[float, int]] = collections.deque(maxlen=30)
        self._attempt = self._readings = 0
        self._reporter: int | None = None
        self._unnamed_bar: tuple[int, int] | None = None

    @property
    def speed(self) -> float | None:
        """`unit` a second."""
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
        if len(self.waiting) < 2:
            return None
        least = min(self.waiting)
        others = (sum(self.waiting) - least) / (len(self.waiting) - 1)
        clear = sorted(self.waiting)[1] - least >= HOLDING_UP / 2
        return (self.waiting.index(least), others) if clear and others - least >= HOLDING_UP else None

    def skim(self, lines: Sequence[LogLine]) -> None:
        """As `read`, but of a flood of readings only the first few and the last: no plot could show more."""
        before, at = self._readings, 0
        while at < len(lines):
            self.read(lines[at : at + _SKIMMED])
            at += _SKIMMED
            if self._readings - before > 1 and lines[-1].time - lines[0].time < len(lines) * _FLOOD_GAP:
                at = max(at, len(lines) - _SKIMMED)

    def read(self, lines: Iterable[LogLine]) -> None:
        for line in lines:
            if line.attempt > self._attempt:
                self._begin(line.attempt)
            text, rank = line.text, line.rank or 0
            if line.attempt < self._attempt or (self._reporter is not None and rank > self._reporter):
                continue
            if len(text) <= _LONGEST and self._read(text.lower(), line.time):
                self._reporter = rank

    def _begin(self, attempt: int) -> None:
        self._attempt, self._resumed = attempt, True
        self._reporter = self._unnamed_bar = self._stated_speed = None
        self.shares = self.waiting = ()
        self._pace.clear()

    def _read(self, text: str, time: float) -> bool:
        if text.startswith("ranks ") and (ranks := _RANKS.match(text)):
            shares, waiting = (tuple(int(word[:-1]) / 100 for word in part.split()) for part in ranks.groups())
            if len(shares) == len(waiting):
                self._balance(shares, waiting)
            return False
        # The Trainer's closing summary holds the mean loss of the whole run.
        loss = _LOSS.search(text) if "loss" in text and "train_runtime" not in text else None
        if not loss and "/" not in text:
            return False
        if _SOURCE_LINE.match(text) or _NOT_TRAINING.search(text, 0, loss.start() if loss else len(text)):
            return False
        place = self._place(text, bool(loss))
        if not place and not loss:
            return False
        if place:
            self._advance(*place, time)
            self._in_epochs = self._in_epochs or ("epoch" in text and place != self._unnamed_bar)
        if stated := {unit: number for number, unit in _SPEED.findall(text)}:
            self.unit = "tokens" if "tokens" in stated else next(iter(stated))
            self._stated_speed = float(stated[self.unit].replace(",", ""))
        if loss:
            self._record(float(loss[1]), bool(place))
        return bool(loss)

    def _balance(self, shares: tuple[float, ...], waiting: tuple[float, ...]) -> None:
        """Waiting is a moving mean, so that one slow step blames no one."""
        before = self.waiting if len(self.waiting) == len(waiting) else waiting
        self.shares = shares
        self.waiting = tuple(old + (new - old) / 8 for old, new in zip(before, waiting, strict=True))

    def _place(self, text: str, has_loss: bool) -> tuple[int, int | None] | None:
        if "|" in text and (bar := _BAR.search(text)):
            place = int(bar[1]), int(bar[2])
            if has_loss or _TRAINING_BAR.match(text):
                return place
            # A bar without a name may count anything. It is the training's once a loss follows it.
            if _UNNAMED_BAR.match(text) and self.steps in (None, place[1]):
                self._unnamed_bar = place
                return place if self.steps else None
            return None
        if (step := _STEP.search(text)) and (has_loss or (step[2] and self.loss is not None)):
            return int(step[1]), int(step[2]) if step[2] else None
        return self._unnamed_bar if has_loss else None

    def _advance(self, step: int, steps: int | None, time: float) -> None:
        if self._resumed and self.by_step:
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

    def _record(self, loss: float, has_step: bool) -> None:
        if not has_step and self.step is None:
            self._count_readings()
        elif not has_step and self.losses.points:
            # Beside numbered losses, one without a step is a summary of some kind.
            return
        self.loss = loss
        self._readings += 1
        x = self.step if self.by_step and self.step is not None else self._readings
        self.losses.add(x, loss)
        if self.speed is not None:
            self.speeds.add(x, self.speed)

    def _count_readings(self) -> None:
        if self.by_step:
            self.by_step = False
            self.losses.renumber()
            self.speeds.renumber()
            self._readings = len(self.losses.points)

    def _steps_a_second(self) -> float | None:
        if len(self._pace) < 2:
            return None
        (began, first), (ended, last) = self._pace[0], self._pace[-1]
        return (last - first) / (ended - began)
