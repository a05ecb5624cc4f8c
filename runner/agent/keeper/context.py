"""What the parts of one keeper share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..base.clock import RunClock
from ..base.processes import Children
from ..mesh.transport import Transport
from ..model.record import IncidentKind, Notice
from ..model.run_folder import RunFolder
from .hooks import Hooks
from .output import LogWriter
from .warm_launcher import WarmLauncher


@dataclass(frozen=True)
class Failure:
    """Something that ends an attempt.

    `at` is when it happened, on `uptime`, if that was before the keeper got round to hearing of it.
    """

    kind: IncidentKind
    text: str
    detail: str = ""
    rank: int | None = None
    at: float | None = None


@dataclass(frozen=True)
class KeeperContext:
    """`changed` has the keeper look at everything anew.

    `saved` tells it that the ranks have finished a save. `notify` shows a warning, and `retract` takes one back by id.
    """

    folder: RunFolder
    node: str
    contained: bool
    secrets: Mapping[str, str]
    log: LogWriter
    events: LogWriter
    clock: RunClock
    children: Children
    transport: Transport
    hooks: Hooks
    warm: WarmLauncher
    failed: Callable[[Failure], None]
    changed: Callable[[], None]
    saved: Callable[[], None]
    notify: Callable[[Notice], None]
    retract: Callable[[str], None]
