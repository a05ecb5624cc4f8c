"""What is known about one node now, and its readings of the last minutes."""

import math
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from ..agent.model.readings import Gpu, Machine, Python, Sample
from .link import DownReason

STALE_AFTER = 3.0
SAMPLES = 600
NODE_READINGS = ("cpu", "memory_used", "disk_read", "disk_write", "net_down", "net_up")
GPU_READINGS = ("utilization", "memory_used", "temperature", "power")
_EPOCH = time.monotonic()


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


class History:
    """One node's recent readings, oldest first. An unknown reading is NaN."""

    def __init__(self) -> None:
        self._values = array("f")
        self._stride = 1
        self._sampled_at = 0.0

    def note(self, node: NodeState) -> None:
        if not node.sample or node.sampled_at == self._sampled_at:
            return
        self._sampled_at = node.sampled_at
        row = [node.sampled_at - _EPOCH, *[getattr(node.sample, name) for name in NODE_READINGS]]
        row += [getattr(gpu, name) for gpu in node.gpus for name in GPU_READINGS]
        if len(row) != self._stride:
            self._values, self._stride = array("f"), len(row)
        self._values.extend([math.nan if value is None else value for value in row])
        del self._values[: -SAMPLES * self._stride]

    def ages(self, now: float) -> list[float]:
        return [now - _EPOCH - then for then in self._values[:: self._stride]]

    def of_node(self, reading: str) -> Sequence[float]:
        return self._values[1 + NODE_READINGS.index(reading) :: self._stride]

    def of_gpu(self, position: int, reading: str) -> Sequence[float]:
        column = 1 + len(NODE_READINGS) + position * len(GPU_READINGS) + GPU_READINGS.index(reading)
        return self._values[column :: self._stride]
