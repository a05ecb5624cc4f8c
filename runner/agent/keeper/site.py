"""What the parts of one keeper share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..record import IncidentKind
from ..store import RunFolder
from .clock import RunClock
from .output import Log
from .processes import Children


@dataclass(frozen=True)
class Site:
    """`failed` takes a kind, a summary, a rank and the detail. `changed` has the keeper look at everything anew."""

    folder: RunFolder
    node: str
    contained: bool
    secrets: Mapping[str, str]
    log: Log
    clock: RunClock
    children: Children
    failed: Callable[[IncidentKind, str, int | None, str], None]
    changed: Callable[[], None]
