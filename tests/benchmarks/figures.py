"""How the benchmarks state a series of measurements."""

import statistics


def spread(values, digits=2, unit=""):
    """The median, with the range."""
    if not values:
        return "-"
    return f"{statistics.median(values):.{digits}f}{unit} ({min(values):.{digits}f} to {max(values):.{digits}f})"
