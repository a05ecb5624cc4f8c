"""How long work tells its caller what it is doing."""

from collections.abc import Callable
from dataclasses import dataclass

from .findings import Finding


@dataclass(frozen=True)
class Progress:
    """The work's present state, which replaces the one before. `fraction` runs from 0 to 1 where it is known."""

    text: str
    fraction: float | None = None


Report = Callable[[str | Progress | Finding], None]
"""A plain string is a line worth keeping."""
