"""What is known about one node at one moment."""

from dataclasses import dataclass

from ..agent.model.readings import Gpu, Machine, Python, Sample
from .link import DownReason

STALE_AFTER = 3.0


@dataclass(frozen=True)
class Down:
    """Why a node is down. `retry_at` is on `time.monotonic`, and None where trying again needs the user."""

    reason: DownReason
    message: str
    fix: str
    retry_at: float | None = None


@dataclass(frozen=True)
class NodeState:
    """One node's state. A node that is neither online nor down is connecting for the first time.

    One that went down keeps its last readings; `sampled_at`, on `time.monotonic`, gives their age.
    """

    name: str
    online: bool = False
    down: Down | None = None
    machine: Machine | None = None
    python: Python | None = None
    sample: Sample | None = None
    sampled_at: float = 0.0
    ping: float | None = None
    """Seconds for a round trip from the operator to the agent."""
    clock_offset: float | None = None
    """Seconds by which the node's clock is ahead of the operator's."""

    @property
    def connecting(self) -> bool:
        return not self.online and self.down is None

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.sample.gpus if self.sample else ()
