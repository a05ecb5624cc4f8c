"""Who takes which samples. Every rank feeds in the same timings, so all reach the same answer unasked."""

import heapq
from collections.abc import Sequence

# The weight of the newest timing: a change of speed is mostly followed within ten steps.
_NEWEST = 0.2
# One hiccup counts as no more than this many times the usual time.
_OUTLIER = 2.0
# New batch shapes cost kernel set-up and allocations, so a split stays until another is this much faster.
_WORTH_MOVING = 1.01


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
        self._observed = 0
        self._counts: list[int] = []

    def observe(self, costs: Sequence[int], seconds: Sequence[float], overheads: Sequence[float]) -> None:
        self._observed += 1
        # The first step pays for warming up.
        if not self._enabled or self._observed == 1:
            return
        paces = [spent / cost if cost else None for cost, spent in zip(costs, seconds, strict=True)]
        if self._observed == 2:
            slowest = max(pace or 0.0 for pace in paces)
            self._pace = [max(pace or slowest, 1e-12) for pace in paces]
            return
        newest = max(_NEWEST, 1 / (self._observed - 1))
        for rank, pace in enumerate(paces):
            if pace is None:
                continue
            usual = self._overhead[rank] + costs[rank] * self._pace[rank]
            overhead = min(overheads[rank], usual * _OUTLIER)
            self._overhead[rank] += newest * (overhead - self._overhead[rank])
            self._pace[rank] += newest * (min(pace, self._pace[rank] * _OUTLIER) - self._pace[rank])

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
        if sum(self._counts) != len(ids) or last_finish(counts) * _WORTH_MOVING < last_finish(self._counts):
            self._counts = counts
        parts, start = [], 0
        for count in self._counts:
            parts.append(list(ids[start : start + count]))
            start += count
        return parts
