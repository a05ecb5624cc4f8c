"""Decides from all ranks' signs of life whether a run has stopped moving, and whom the others wait for. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

WARN_AFTER = 20.0


@dataclass(frozen=True)
class Pulse:
    """One rank's signs of life.

    `still` is seconds without output, I/O or a change of place; `idle` is seconds without using the CPU.

    `waiting` means inside torch.distributed, or held up with an NCCL collective unfinished.
    A rank that `spins` keeps a core busy while it waits, as NCCL does.
    """

    rank: int
    node: str
    still: float = 0.0
    idle: float = 0.0
    collectives: int | None = None
    waiting: bool = False
    spins: bool = False
    place: str = ""
    frozen: bool = False
    exited: bool = False


def _behind(pulses: Sequence[Pulse]) -> list[Pulse]:
    """The ranks that have entered fewer collectives than some other.

    Gloo counts `send` and `recv` too, so a rank that itself waits is behind only where every rank waits.
    """
    counts = [pulse.collectives for pulse in pulses if pulse.collectives is not None]
    fewer = [pulse for pulse in pulses if pulse.collectives is not None and pulse.collectives < max(counts)]
    return fewer if all(pulse.waiting for pulse in pulses) else [pulse for pulse in fewer if not pulse.waiting]


def standstill(pulses: Sequence[Pulse]) -> float:
    """Seconds for which no rank has shown progress."""
    behind = _behind(pulses)

    def quiet(pulse: Pulse) -> float:
        only_spinning = pulse.spins and (pulse.waiting or (bool(behind) and pulse not in behind))
        return pulse.still if only_spinning else min(pulse.still, pulse.idle)

    return min((quiet(pulse) for pulse in pulses if not pulse.exited), default=0.0)


def awaited(pulses: Sequence[Pulse]) -> list[Pulse]:
    """The ranks that the others wait for. Empty where that cannot be told."""
    if behind := _behind(pulses):
        return behind
    outside = [pulse for pulse in pulses if not pulse.waiting]
    return outside if len(outside) < len(pulses) or len(pulses) == 1 else []


def describe(pulses: Sequence[Pulse]) -> str:
    def line(pulse: Pulse) -> str:
        count = "" if pulse.collectives is None else f", {pulse.collectives} collectives"
        place = "exited" if pulse.exited else pulse.place or "unknown place"
        return f"rank {pulse.rank} on {pulse.node}: {place}{count}"

    suspects = awaited(pulses)
    return "\n".join(map(line, sorted(pulses, key=lambda pulse: (pulse not in suspects, pulse.rank))[:16]))
