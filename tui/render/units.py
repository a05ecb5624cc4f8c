"""Readings as short text, meters and sparklines. None is a dash, never a zero."""

import functools
import itertools
import math
from collections.abc import Sequence

from ...runner.text import size
from .line import UNKNOWN, Line, Role

GIB = 1 << 30
# The full block is left out, so that the lines of neighbouring rows do not touch.
_LEVELS = "▁▂▃▄▅▆▇"


def reading(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}{unit}"


def gibibytes(used: int | None, total: int | None) -> str:
    if used is None and total is None:
        return UNKNOWN
    part = UNKNOWN if used is None else f"{used / GIB:,.{0 if used >= 99.95 * GIB else 1}f}"
    return f"{part}/{UNKNOWN if total is None else f'{total / GIB:,.0f}'}"


def megabytes(rate: float | None) -> str:
    return UNKNOWN if rate is None else f"{rate / 1e6:.{1 if 5e4 <= rate < 9.95e6 else 0}f}"


def per_second(rate: float | None) -> str:
    return UNKNOWN if rate is None else f"{size(rate)}/s"


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.000095:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"


def figure(value: float) -> str:
    """Three or four digits of a number of any size."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def meter(fraction: float | None, width: int, role: Role = "good") -> Line:
    whole, part = divmod(round(min(1, max(0, fraction or 0)) * width * 2), 2)
    filled = "━" * whole + "╸" * part
    return [(filled, role), ("─" * (width - len(filled)), "faint")]


def sparkline(values: Sequence[float], width: int, scale: tuple[float, float] | None = None) -> str:
    """The last `width` values, on `scale` or on their own range. NaN leaves a gap."""
    values = values[-width:]
    known = list(filter(math.isfinite, values))
    low, high = scale or (min(known, default=0), max(known, default=0))
    if not 0 < high - low < math.inf:
        return ("▄" * len(known)).rjust(width)
    return "".join(map(_level, values, itertools.repeat(low), itertools.repeat(high))).rjust(width)


# A large grid has thousands of these, and they are whole percents.
@functools.lru_cache(maxsize=1024)
def _level(value: float, low: float, high: float) -> str:
    return _LEVELS[min(6, max(0, int((value - low) / (high - low) * 7)))] if math.isfinite(value) else " "


def usual_range(values: Sequence[float]) -> tuple[float, float]:
    """The least and the greatest of `values`, without a few spikes that would flatten all the others."""
    ordered = sorted(values)
    if len(ordered) < 8:
        return ordered[0], ordered[-1]
    few = 1 + len(ordered) // 20
    low, high = ordered[few], ordered[-1 - few]
    reach = 5 * (high - low) or math.inf
    usual = [value for value in ordered if low - reach <= value <= high + reach]
    return usual[0], usual[-1]


def thinned(values: Sequence[float], count: int) -> list[float]:
    """At most `count` means of neighbouring values."""
    if len(values) <= count:
        return list(values)
    edges = [len(values) * index // count for index in range(count + 1)]
    return [sum(values[start:end]) / (end - start) for start, end in itertools.pairwise(edges)]
