"""What each plot shows."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...runner.nodes.snapshot import History, NodeState
from ...runner.runs.metrics import LOSS, Curve, default_figure
from ...runner.runs.progress import TrainingProgress
from .run import speed
from .units import GIB, figure

NO_LOSS = "No loss was read from the output. Lines such as `step 10 loss 1.23` are understood."
_FEWEST_TO_SMOOTH, _SMOOTH_POINTS = 12, 40
_SPANS = (60, 120, 240, 600)


class Series(NamedTuple):
    """One curve's points, from left to right. An unknown y is NaN."""

    xs: Sequence[float]
    ys: Sequence[float]


@dataclass(frozen=True)
class Chart:
    """What one plot shows.

    `top` fixes the scale from zero; `span` the x axis. Each y is shown in `unit`s. `empty` says why none is.
    """

    title: str
    curves: Sequence[Series]
    labels: Sequence[str] = ()
    top: float | None = None
    span: tuple[float, float] | None = None
    x_label: Callable[[float], str] = "{:,.0f}".format
    unit: float = 1
    empty: str = "Not reported."


def series_of(curve: Curve, smooth: bool = False) -> Series:
    """A `smooth` one has the median of each stretch of points, which a spike does not move."""
    xs, ys = [x for x, _ in curve.points], [y for _, y in curve.points]
    if not smooth or len(xs) < _FEWEST_TO_SMOOTH:
        return Series(xs, ys)
    size = max(3, len(xs) // _SMOOTH_POINTS)
    stretches = [slice(max(0, end - size), end) for end in range(len(xs), 0, -size)][::-1]
    return Series(
        [statistics.fmean(xs[each]) for each in stretches], [statistics.median(ys[each]) for each in stretches]
    )


def figure_title(name: str) -> str:
    return "Loss" if name == LOSS else name


def run_charts(training: TrainingProgress, chosen: str | None = None, smooth: bool = False) -> list[Chart]:
    """The `chosen` figure if the run has it, else its validation loss or its loss; and its throughput."""
    last = training.metrics.last
    name = chosen if chosen and (chosen in last or chosen == LOSS) else default_figure(last)
    if name == LOSS:
        attempts = {training.attempt: training.losses} | dict(reversed(training.earlier.items()))
        curves, value = {f"attempt {number}": curve for number, curve in attempts.items()}, training.loss
    else:
        # A validation loss is read against the training's.
        beside = {LOSS: training.losses} if name == default_figure(last) and training.losses.points else {}
        curves, value = {name: training.curve(name), **beside}, last[name]
    about = ["by step" if training.by_step else "by reading", *["smoothed"] * smooth]
    title = figure_title(name) + ("" if value is None else f" {figure(value)} · {' · '.join(about)}")
    series = [series_of(curve, smooth) for curve in curves.values()]
    speeds = series_of(training.speeds, smooth)
    pace, top = f"Throughput {speed(training) or ''}".rstrip(), max(speeds.ys, default=0) * 1.1
    return [
        Chart(title, series, list(curves) if len(curves) > 1 else [], empty=NO_LOSS),
        Chart(pace, [speeds], top=top, empty="Not known."),
    ]


def _ago(seconds: float) -> str:
    minutes = -seconds / 60
    return "now" if not seconds else f"{minutes:g}m ago" if minutes >= 1 else f"{-seconds:.0f}s ago"


def node_charts(node: NodeState, history: History) -> list[Chart]:
    """A node's charts: four for its GPUs, if it has any, then four for the machine."""
    ages = history.ages(node.sampled_at)
    span = next((span for span in _SPANS if ages and span >= ages[0]), _SPANS[-1])
    times = [-age for age in ages]

    def chart(
        title: str, series: Sequence[Sequence[float]], labels: Sequence[str], top: float, unit: float = 1
    ) -> Chart:
        return Chart(title, [Series(times, ys) for ys in series], labels, top / unit or 1, (-span, 0), _ago, unit)

    def of_gpus(title: str, reading: str, top: float, unit: float = 1) -> Chart:
        series = [history.of_gpu(position, reading) for position in range(len(node.gpus))]
        return chart(title, series, [str(gpu.index) for gpu in node.gpus] if len(series) > 1 else (), top, unit)

    gpus = [
        of_gpus("GPU load %", "utilization", 100),
        of_gpus("VRAM GiB", "memory_used", max((gpu.memory_total or 0 for gpu in node.gpus), default=0), GIB),
        of_gpus("GPU temperature", "temperature", 100),
        of_gpus("Power W", "power", max((gpu.power_limit or 0 for gpu in node.gpus), default=0)),
    ]
    memory = (node.sample and node.sample.memory_total) or 0
    disk = [history.of_node("disk_read"), history.of_node("disk_write")]
    return [
        *(gpus if node.gpus else ()),
        chart("CPU %", [history.of_node("cpu")], (), 100),
        chart("RAM GiB", [history.of_node("memory_used")], (), memory, GIB),
        chart("Disk MB/s", disk, ("read", "write"), 1e6, 1e6),
        chart("Network MB/s", [history.of_node("net_down"), history.of_node("net_up")], ("down", "up"), 1e6, 1e6),
    ]
