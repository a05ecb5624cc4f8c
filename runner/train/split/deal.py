"""Decides which rank holds which layers. Pure, so every rank reaches the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

_WORTH_UNEVEN = 1.1
"""A smaller gain is within the error of the measured speeds."""


@dataclass(frozen=True)
class Costs:
    """Of each layer. The first and the last include what lies before and after the layers."""

    work: Sequence[float]
    memory: Sequence[int]
    activations: int = 0
    """Bytes that any layer keeps for each micro-batch under way."""
    scratch: int = 0
    """Bytes that a rank needs for a moment, whichever layers it has."""


def micro_batches_under_way(rank: int, ranks: int) -> int:
    """Two for each later rank: one that it works on, and one on the wire."""
    return 2 * (ranks - 1 - rank) + 1


def net_of_waiting(speeds: Sequence[float], micro_batches: int) -> list[float]:
    """The speeds over a whole step. Each earlier rank costs a rank one micro-batch's time, at the start and the end."""
    return [speed * micro_batches / (micro_batches + rank) for rank, speed in enumerate(speeds)]


def memory_needed(costs: Costs, layers: range, rank: int, ranks: int) -> int:
    kept = len(layers) * costs.activations * micro_batches_under_way(rank, ranks)
    return sum(costs.memory[layers.start : layers.stop]) + kept + costs.scratch


def deal(costs: Costs, speeds: Sequence[float], room: Sequence[float]) -> list[range] | None:
    """At least one layer for each rank, so that the slowest is as quick as can be. None if they cannot fit."""

    def slowest(runs: list[range]) -> float:
        return max(sum(costs.work[run.start : run.stop]) / speed for run, speed in zip(runs, speeds, strict=True))

    by_speed, even = _quickest(costs, speeds, room), _quickest(costs, [1.0] * len(speeds), room)
    if by_speed is None or even is None:
        return None
    return by_speed if slowest(by_speed) * _WORTH_UNEVEN < slowest(even) else even


def _quickest(costs: Costs, speeds: Sequence[float], room: Sequence[float]) -> list[range] | None:
    count, work_before = len(costs.work), [0.0, *accumulate(costs.work)]
    # For each number of layers dealt so far: the slowest rank's time, the sum of squared times, and the runs.
    best: dict[int, tuple[float, float, list[range]]] = {0: (0.0, 0.0, [])}
    for rank, speed in enumerate(speeds):
        reached: dict[int, tuple[float, float, list[range]]] = {}
        for start, (slowest, squares, runs) in best.items():
            for stop in range(start + 1, count + 1):
                if memory_needed(costs, range(start, stop), rank, len(speeds)) > room[rank]:
                    break
                time = (work_before[stop] - work_before[start]) / speed
                option = (max(slowest, time), squares + time**2, [*runs, range(start, stop)])
                if stop not in reached or option[:2] < reached[stop][:2]:
                    reached[stop] = option
        best = reached
    return best[count][2] if count in best else None
