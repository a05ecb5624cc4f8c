"""Decides from what one node's ranks report whether they train with the other nodes' ranks or by themselves. Pure."""

from collections import defaultdict

from ..model.layout import Placement, is_python_command
from ..model.record import IncidentKind
from ..model.spec import Launcher

PATIENCE = 30.0
"""Seconds for which ranks may take optimizer steps by themselves. A script may do so before it joins the others."""
FAULTS: dict[IncidentKind, str] = {
    "own-group": "formed a process group of their own, without the other nodes",
    "no-group": "trained without a process group, so each has a model of its own",
}


class Meeting:
    def __init__(self, launcher: Launcher, placement: Placement) -> None:
        # Under the other launchers, ranks may meet without torch.distributed, and a script may do as it likes.
        self._needs_group = launcher in ("torchrun", "node")
        is_free = not self._needs_group and is_python_command(placement.command)
        self._is_expected = placement.world_size > len(placement.ranks) and not is_free
        self._unfinished = set(placement.ranks)
        self._groups: dict[tuple[str, int], set[int]] = defaultdict(set)
        self._first_step: float | None = None

    def joined(self, place: str, size: int, rank: int) -> None:
        """A process on this node has become `rank` of a group of `size`, whose store is at `place`."""
        self._groups[place, size].add(rank)

    def stepped(self, now: float) -> None:
        self._first_step = self._first_step or now

    def succeeded(self, rank: int) -> None:
        self._unfinished.discard(rank)

    def fault(self, now: float) -> IncidentKind | None:
        """One of FAULTS, once it is clear that the ranks do not meet the others."""
        # A group with a member elsewhere is a meeting.
        if not self._is_expected or any(len(ranks) != size for (_, size), ranks in self._groups.items()):
            return None
        if self._unfinished and now - (self._first_step or now) < PATIENCE:
            return None
        if self._groups:
            return "own-group"
        return "no-group" if self._first_step and self._needs_group else None
