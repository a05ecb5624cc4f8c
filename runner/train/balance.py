"""Who takes which samples. Every rank feeds in the same timings, so all reach the same answer unasked."""

import heapq
import math
import statistics
from collections import deque
from collections.abc import Sequence

_STEPS_REMEMBERED = 24
# A rank's speed has changed, and its older timings are forgotten, once this many in a row are off by this factor.
_STEPS_TO_CHANGE = 5
_CHANGED = 1.3
# A split stays until another is faster by this part, and by the error of the timings.
_WORTH_MOVING = 0.01
_ERROR_OF_ONE_TIMING = 0.15


class _Timings:
    """One rank's recent timings. It goes by their median, which a hiccup does not move."""

    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self.usual: float | None = None

    def add(self, value: float) -> None:
        self._values.append(value)
        newest = list(self._values)[-_STEPS_TO_CHANGE:]
        if self.usual and (min(newest) > self.usual * _CHANGED or max(newest) < self.usual / _CHANGED):
            self._values = deque(newest, _STEPS_REMEMBERED)
        self.usual = statistics.median(self._values)

    @property
    def error(self) -> float:
        """How far `usual` may be off, as a part of it. A few timings prove little."""
        if not self.usual:
            return 0.0
        count = len(self._values)
        spread = statistics.median(abs(each / self.usual - 1) for each in self._values)
        return max(3 * spread / math.sqrt(count), _ERROR_OF_ONE_TIMING / count)


def longest_first(ids: Sequence[int], costs: Sequence[int]) -> list[int]:
    """In this order a pass holds samples of like length, which keeps padding low."""
    return [each for _, each in sorted(zip(costs, ids, strict=True), key=lambda pair: -pair[0])]


class Balancer:
    """Models a rank's step as `overhead + cost * pace`, and splits a batch so that all finish together.

    A sample's cost is its number of tokens, or 1. Where part of a pass does not grow with its size, pace is
    off at first, but the only split that the feedback leaves alone is the one with equal times.
    """

    def __init__(self, ranks: int, enabled: bool) -> None:
        self._ranks = range(ranks)
        self._enabled = enabled
        self._pace = [1.0] * ranks
        self._overhead = [0.0] * ranks
        self._paces = [_Timings() for _ in self._ranks]
        self._overheads = [_Timings() for _ in self._ranks]
        self._warmed_up = False
        self._counts: list[int] = []

    def observe(self, costs: Sequence[int], seconds: Sequence[float], overheads: Sequence[float]) -> None:
        if not (self._enabled and self._warmed_up):
            self._warmed_up = True
            return
        for rank in self._ranks:
            if costs[rank]:
                self._paces[rank].add(max(seconds[rank] / costs[rank], 1e-12))
                self._overheads[rank].add(overheads[rank])
        slowest = max(each.usual or 0.0 for each in self._paces)
        self._pace = [each.usual or slowest for each in self._paces]
        self._overhead = [each.usual or 0.0 for each in self._overheads]

    def split(self, ids: Sequence[int], costs: Sequence[int]) -> list[list[int]]:
        """Each rank's samples, longest first. A slow rank keeps one, to be timed."""
        if len(set(costs)) == 1:
            return self._split_alike(ids, costs[0])
        ordered = longest_first(ids, costs)
        if not self._enabled:
            return [ordered[rank :: len(self._ranks)] for rank in self._ranks]
        parts: list[list[int]] = [[] for _ in self._ranks]
        busy = list(self._overhead)
        for position, (cost, each) in enumerate(zip(sorted(costs, reverse=True), ordered, strict=True)):
            idle = [rank for rank in self._ranks if not parts[rank]]
            takers = idle if len(idle) >= len(ids) - position else self._ranks
            _, taker = min((busy[rank] + cost * self._pace[rank], rank) for rank in takers)
            busy[taker] += cost * self._pace[taker]
            parts[taker].append(each)
        return parts

    def _split_alike(self, ids: Sequence[int], cost: int) -> list[list[int]]:
        def finish(rank: int, count: int) -> float:
            return self._overhead[rank] + count * cost * self._pace[rank]

        def last_finish(counts: list[int]) -> float:
            return max(finish(rank, count) for rank, count in enumerate(counts))

        counts = [int(len(ids) >= len(self._ranks)) for _ in self._ranks]
        next_finish = sorted((finish(rank, count + 1), rank) for rank, count in enumerate(counts))
        for _ in range(len(ids) - sum(counts)):
            rank = next_finish[0][1]
            counts[rank] += 1
            heapq.heapreplace(next_finish, (finish(rank, counts[rank] + 1), rank))
        # The slowest rank sets the pace, so a split that follows noise loses whatever it is off by.
        margin = 1 + _WORTH_MOVING + statistics.fmean(each.error for each in self._paces)
        if sum(self._counts) != len(ids) or last_finish(counts) * margin < last_finish(self._counts):
            self._counts = counts
        # A tiny share is mostly the fixed part of a pass, so it grows back only by steps that each gain little.
        first_finish, idlest = min((finish(rank, count), rank) for rank, count in enumerate(self._counts))
        if first_finish * _CHANGED < last_finish(self._counts) and counts[idlest] > self._counts[idlest]:
            self._counts = counts
        parts, start = [], 0
        for count in self._counts:
            parts.append(list(ids[start : start + count]))
            start += count
        return parts
