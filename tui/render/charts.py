"""What each plot shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...runner.nodes.history import History
from ...runner.nodes.snapshot import NodeState
from ...runner.runs.metrics import Curve
from ...runner.runs.progress import TrainingProgress
from .run import speed
from .units import GIB, figure

NO_LOSS = "No loss was read from the output. Lines such as `step 10 loss 1.23` are understood."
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


def series_of(curve: Curve) -> Series:
    return Series([x for x, _ in curve.points], [y for _, y in curve.points])


def run_charts(training: TrainingProgress) -> list[Chart]:
    attempts = {training.attempt: training.losses} | dict(reversed(training.earlier.items()))
    labels = [f"attempt {number}" for number in attempts] if len(attempts) > 1 else []
    speeds = series_of(training.speeds)
    along = "by step" if training.by_step else "by reading"
    loss = "Loss" if training.loss is None else f"Loss {figure(training.loss)} · {along}"
    pace, top = f"Throughput {speed(training) or ''}".rstrip(), max(speeds.ys, default=0) * 1.1
    return [
        Chart(loss, [series_of(curve) for curve in attempts.values()], labels, empty=NO_LOSS),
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
