"""The figures of each step: events for the keeper, progress lines, metrics.jsonl and TensorBoard."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ..rank.hooks.timing import stopwatch
from ..rank.reports import Fix, ProgressEvent, Setup, StepReporter, StepTimes, send
from .errors import require
from .events import warn
from .group import RankGroup
from .output import OutputFolder, replacing, writing
from .step import StepResult

FORMAT = 1
_PROGRESS_SECONDS = 0.5
_RANKS_SECONDS = 2.0


def record_of(result: StepResult) -> dict[str, Any]:
    record: dict[str, Any] = {
        "format": FORMAT,
        "step": result.step,
        "loss": result.loss,
        "samples_per_second": result.samples / result.seconds,
        "lr": result.learning_rate,
        "gradient_norm": result.gradient_norm,
        "time": time.time(),
        "seconds": result.seconds,
        "sync": result.sync,
        "sync_seconds": result.sync_seconds,
    }
    if result.tokens is not None:
        record["tokens_per_second"] = result.tokens / result.seconds
    record["ranks"] = [
        {
            "samples": count,
            "share": round(share, 4),
            "batch_size": int(report.pass_size),
            "data_seconds": round(report.data_seconds, 6),
            "compute_seconds": round(report.compute_seconds + report.update_seconds, 6),
            "waiting_seconds": round(waiting, 6),
            "peak_memory": int(report.peak_memory),
            "weight_bytes": int(report.weight_bytes),
        }
        for count, share, report, waiting in zip(
            result.counts, result.shares, result.reports, result.waiting_seconds, strict=True
        )
    ]
    for figures, run in zip(record["ranks"], result.layers or (), strict=False):
        figures |= {"first_layer": run.start, "layers": len(run)}
    return record


def speeds(results: list[StepResult]) -> dict[str, float]:
    """Samples a second over all of `results`, and then tokens a second if the model reads text."""
    seconds = sum(each.seconds for each in results)
    done = {"samples": sum(each.samples for each in results), "tokens": sum(each.tokens or 0 for each in results)}
    return {unit: count / seconds for unit, count in done.items() if count}


def progress_line(result: StepResult, steps: int, speed: dict[str, float]) -> str:
    line = f"step {result.step}/{steps}  loss {result.loss:.4f}  {speed['samples']:.1f} samples/s"
    return f"{line}  {speed['tokens']:.0f} tokens/s" if "tokens" in speed else line


def step_times(result: StepResult, rank: int) -> StepTimes:
    report = result.reports[rank]
    return StepTimes(
        step=result.step,
        samples=result.counts[rank] if result.layers is None else len(result.layers[rank]),
        seconds=result.seconds,
        data=report.data_seconds,
        passes=report.compute_seconds,
        update=report.update_seconds,
        sync=result.sync_seconds,
        waiting=result.waiting_seconds[rank],
    )


def open_fixes(result: StepResult, balances: bool) -> tuple[Fix, ...]:
    """The changes that could make such a step faster, and whose gain can be predicted."""
    is_open: dict[Fix, bool] = {
        "balance": not balances,
        "fp16": result.sync == "full",
        "accumulation": result.sync != "diloco",
        "fewer-nodes": True,
    }
    return tuple(fix for fix in is_open if is_open[fix] and result.layers is None)


def ranks_line(results: list[StepResult]) -> str:
    seconds = sum(each.seconds for each in results)
    parts = [sum(column) for column in zip(*(each.shares for each in results), strict=True)]
    waits = [sum(column) for column in zip(*(each.waiting_seconds for each in results), strict=True)]
    shares = " ".join(f"{part / len(results):.0%}" for part in parts)
    return f"ranks  share {shares}  waiting {' '.join(f'{min(1, wait / seconds):.0%}' for wait in waits)}"


def _drop_after(path: Path, step: int) -> None:
    """Remove the steps after the checkpoint, which will be taken again, and any half line that a crash left."""
    with replacing(path) as partial, partial.open("wb") as kept, path.open("rb") as lines:
        for line in lines:
            try:
                if json.loads(line)["step"] <= step:
                    kept.write(line.rstrip() + b"\n")
            except (ValueError, KeyError, TypeError):
                continue


def _tensorboard(folder: Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard.writer import SummaryWriter
    except ImportError:
        return None
    except Exception as error:
        warn(f"TensorBoard is installed but does not load, so it gets no metrics: {error}")
        return None
    return SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10, max_queue=1000)


class Metrics:
    """Prints and writes the figures.

    Every node writes metrics.jsonl, so the history is whole on whichever becomes rank 0 next.
    """

    def __init__(self, output: OutputFolder, group: RankGroup, resumed: int, steps: int, balances: bool) -> None:
        # The trainer knows its steps better than the hooks for a script do.
        stopwatch.stop()
        self._reporter = StepReporter(Setup(group.size))
        self._balances = balances
        self._group = group
        self._steps = steps
        self._path = output.folder / "metrics.jsonl"
        self._file: BinaryIO | None = None
        self._board: Any = None
        with group.together(), writing(self._path):
            if output.writes:
                if self._path.exists():
                    _drop_after(self._path, resumed)
                self._file = self._path.open("ab", buffering=0)
            if group.rank == 0:
                self._board = _tensorboard(output.folder / "tensorboard", resumed)
        self._for_progress: list[StepResult] = []
        self._for_ranks: list[StepResult] = []
        self._progress_at = -math.inf
        self._ranks_at = time.monotonic()

    def show(self, result: StepResult, last: bool) -> None:
        self._reporter.setup = Setup(self._group.size, "built-in", open_fixes(result, self._balances))
        self._reporter.add(step_times(result, self._group.rank))
        self._reporter.stepped(result.step)
        if self._group.rank != 0:
            return
        now = time.monotonic()
        self._for_progress.append(result)
        if last or now - self._progress_at >= _PROGRESS_SECONDS:
            *_, (unit, most_telling) = (speed := speeds(self._for_progress)).items()
            send("progress", ProgressEvent(result.step, self._steps, result.loss, most_telling, unit))
            self._group.say(progress_line(result, self._steps, speed))
            self._for_progress, self._progress_at = [], now
        if self._group.size > 1:
            self._for_ranks.append(result)
            if now - self._ranks_at >= _RANKS_SECONDS:
                self._group.say(ranks_line(self._for_ranks))
                self._for_ranks, self._ranks_at = [], now

    def write(self, result: StepResult, extra: dict[str, float]) -> None:
        extra = {name: value for name, value in extra.items() if math.isfinite(value)}
        if extra and self._group.rank == 0:
            send("progress", ProgressEvent(result.step, self._steps, metrics=extra))
        if self._file is None:
            return
        record = record_of(result) | extra
        try:
            self._file.write(json.dumps(record).encode() + b"\n")
            if self._board:
                self._plot(record)
        except OSError as error:
            warn(f"metrics are no longer written to {self._path.parent}: {error.strerror}")
            self.close()

    def _plot(self, record: dict[str, Any]) -> None:
        summary = require("tensorboard.compat.proto.summary_pb2", "TensorBoard").Summary
        values = {name: value for name, value in record.items() if isinstance(value, float) and name != "time"}
        for rank, figures in enumerate(record["ranks"]):
            values |= {f"{name}/rank{rank}": value for name, value in figures.items()}
        # One event a step: add_scalar() for each value would cost milliseconds.
        event = summary(value=[summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        self._board.file_writer.add_summary(event, record["step"])

    def close(self) -> None:
        self._reporter.flush()
        for sink in (self._file, self._board):
            if sink:
                # A full disk fails the last flush too, and must not hide why the run ends.
                with suppress(OSError):
                    sink.close()
        self._file = self._board = None
