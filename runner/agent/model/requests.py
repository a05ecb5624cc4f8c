"""What an agent and a keeper say to each other over the keeper's control socket."""

from dataclasses import dataclass, field
from typing import Literal

from .spec import RunSpec


@dataclass(frozen=True)
class ControlRequest:
    """What an agent asks of a keeper.

    `watch`, `stop` and `stacks` must stay as they are: old keepers outlive upgrades.
    """

    do: Literal["watch", "introduce", "stage", "go", "stop", "stacks", "invite"]
    spec: RunSpec | None = None
    now: float = 0.0
    token: str | None = None
    first_attempt: int = 1
    grace: float | None = None
    superseded: bool = False


@dataclass(frozen=True)
class Invitation:
    """What a keeper needs to take part in a run. `first_attempt` is 0 where the run has yet to get its Go."""

    spec: RunSpec
    key: str = field(repr=False)
    first_attempt: int = 0
