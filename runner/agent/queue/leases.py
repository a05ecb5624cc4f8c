"""Which waiting runs get which GPUs of this machine. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..model.readings import Gpu

BEHIND = "earlier runs go first"
_UNDECLARED_SHARE = 0.75
"""A run that declares no memory starts once others' processes leave it this much of a GPU."""
_LAST_SHARE = 0.2


@dataclass(frozen=True)
class Lease:
    """A run's hold on `units`: GPUs, or the slot of a node that has none. `memory` is what it declares for each."""

    run: str
    units: tuple[str, ...]
    memory: int | None = None
    project: str = ""


def units_of(gpus: Sequence[str], slot: int) -> tuple[str, ...]:
    return tuple(gpus) or (f"slot {slot}",)


class Dealer:
    """Deals out GPUs, first come, first served. Offer it the waiting runs in their order."""

    def __init__(self, leases: Iterable[Lease], gpus: Iterable[Gpu]) -> None:
        self._leases = list(leases)
        self._training = {lease.run for lease in self._leases}
        self._gpus = {gpu.uuid or str(gpu.index): gpu for gpu in gpus}
        self._awaited: set[str] = set()

    def deal(self, choices: Sequence[Lease], node: str) -> int | str:
        """Grant the first of a run's `choices` that is free, and return its position; or else return why none is."""
        obstacles = []
        for position, wanted in enumerate(choices):
            found = [obstacle for unit in wanted.units if (obstacle := self._obstacle(unit, wanted, node))]
            if not found:
                self._leases.append(wanted)
                return position
            obstacles += found
        # No later run may take these, or a run that needs several could wait for ever.
        self._awaited.update(unit for wanted in choices for unit in wanted.units)
        return next((obstacle for obstacle in obstacles if obstacle != BEHIND), BEHIND)

    def _obstacle(self, unit: str, wanted: Lease, node: str) -> str | None:
        if unit in self._awaited:
            return BEHIND
        gpu = self._gpus.get(unit)
        holders = [lease for lease in self._leases if unit in lease.units and lease.run != wanted.run]
        name = f"GPU {gpu.index} of {node}" if gpu else node
        if gpu and gpu.error:
            return f"{name} does not answer"
        if holders and not (gpu and wanted.memory and _has_room(gpu, wanted.memory, holders)):
            of_project = f" of the project {holders[0].project}" if holders[0].project != wanted.project else ""
            return f"{name} is held by {holders[0].run}{of_project}" if holders[0].run in self._training else BEHIND
        # A restart takes over from the run's earlier generation, whose memory is about to be freed.
        if gpu and not any(unit in lease.units for lease in self._leases) and _is_filled(gpu, wanted.memory):
            largest = max(gpu.processes or (), key=lambda process: process.memory or 0, default=None)
            user = f"{largest.command or 'a process'} (pid {largest.pid})" if largest else "another program"
            return f"{name} is filled by {user}"
        return None


def _is_filled(gpu: Gpu, memory: int | None) -> bool:
    if not gpu.memory_total:
        return False
    # WSL2 and containers do not list what others use. Nor is a display's memory a process's.
    if gpu.memory_total - (gpu.memory_used or 0) < gpu.memory_total * _LAST_SHARE:
        return True
    return not _has_room(gpu, memory or int(gpu.memory_total * _UNDECLARED_SHARE), ())


def _has_room(gpu: Gpu, memory: int, holders: Sequence[Lease]) -> bool:
    if not gpu.memory_total or not all(lease.memory for lease in holders):
        return False
    runs = {lease.run for lease in holders}
    foreign = sum(process.memory or 0 for process in gpu.processes or () if process.run not in runs)
    return sum(lease.memory or 0 for lease in holders) + memory + foreign <= gpu.memory_total
