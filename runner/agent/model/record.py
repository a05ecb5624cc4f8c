"""What a keeper writes down about its part of a run.

Records are stored, so a new field needs a default, and every value that a release has written must still be read.

Times are on the run's clock, which starts as the operator's and which the keepers hold in step.
"""

from dataclasses import dataclass, field
from typing import Literal

from ..base.codec import Malformed
from .spec import FORMAT, Label

UNKNOWN_JOB = "?"
"""The job of a record that stands in for a damaged one."""
_END_OF_TIME = 1e11

Outcome = Literal["succeeded", "failed", "stopped", "unknown"]
Phase = Literal["preparing", "ready", "starting", "running", "ending", "waiting", "cut-off", "ended", "unknown"]
"""`preparing` and `ready` come before Go. `waiting` is between attempts, or outside the current one.
`cut-off` is waiting for nodes without which there can be no attempt here."""
RankPhase = Literal["starting", "running", "saving", "frozen", "exited", "unknown"]
IncidentKind = Literal[
    "exception",
    "exit",
    "signal",
    "out-of-memory",
    "launch",
    "silent",
    "lost",
    "slept",
    "rebooted",
    "keeper-died",
    "frozen",
    "stalled",
    "repeats",
    "own-group",
    "no-group",
    "log-truncated",
    "code-changed",
    "on-finish",
    "unknown",
]


@dataclass(frozen=True)
class Incident:
    """Something that happened to `node`. A `fatal` one ended its attempt.

    `witnesses` is set when a peer was lost: the reporter, then the nodes that it could still hear.
    """

    kind: IncidentKind
    node: str
    attempt: int
    time: float
    text: str
    rank: int | None = None
    detail: str = ""
    fatal: bool = False
    witnesses: tuple[str, ...] = ()


@dataclass(frozen=True)
class Notice:
    """A warning that the operator shows as it is. `id` names an entry of the catalogue of findings."""

    id: str
    node: str | None
    text: str
    detail: str = ""
    fix: str = ""


@dataclass(frozen=True)
class Rank:
    rank: int
    phase: RankPhase = "starting"
    pid: int | None = None
    exit_code: int | None = None
    ended: float | None = None
    breakpoint: str = ""
    """Where the rank waits for `rankdeck debug`, if it does."""


@dataclass(frozen=True)
class Attempt:
    """This keeper's vote for an attempt, and what came of it."""

    number: int
    members: tuple[str, ...]
    started: float
    ended: float | None = None
    outcome: Outcome | None = None
    ranks: tuple[Rank, ...] = ()


@dataclass(frozen=True)
class HeldSave:
    """A save of the `shared` paths that a node holds whole. `kept` says why, unless it is the newest."""

    number: int
    step: int | None
    time: float
    bytes: int
    kept: str | None = None


@dataclass(frozen=True)
class Waiting:
    """Why a queued run has not started. Runs with a lower `order` go first.

    One that `needs_operator` goes on only after `rankdeck queue --resume`. `after` are the runs that it still follows.
    """

    reason: str
    order: float
    needs_operator: bool = False
    after: tuple[str, ...] = ()


@dataclass(frozen=True)
class Record:
    """One keeper's part of a run. `alerts` hold for now; `incidents` are history, and include the first of each peer.

    `alive` is not trusted from disk: the agent sets it. `torch` is what the waiting launcher found. `saved_at` is the
    time of the save of the `shared` paths that this node holds.

    A `queued` run's `workdir` is its own. While it is `waiting` it has no keeper, and its record comes from the queue.
    One that was `cancelled` left the queue without ever starting, and was to start `after` those runs. `from_save` is
    the save that one which waits is to begin from. A record of a run that started `elsewhere` is what this node's queue
    has heard of it, so that the run is known while its own `nodes` are out of reach.
    """

    run: str
    generation: int
    node: str
    job: str
    created: float
    nodes: tuple[str, ...]
    command: tuple[str, ...]
    args: tuple[str, ...] = ()
    chosen: tuple[str, ...] = ()
    min_nodes: int = 1
    workdir: str = ""
    python: str = ""
    gpus: tuple[str, ...] = ()
    container: str | None = None
    stop_grace: float = 10
    node_timeout: float = 60
    address: str = ""
    interface: str = ""
    keeper_port: int = 0
    transport: str = "direct"
    boot: str = ""
    phase: Phase = "preparing"
    launched: bool = False
    outcome: Outcome | None = None
    attempts: tuple[Attempt, ...] = ()
    incidents: tuple[Incident, ...] = ()
    alerts: tuple[Incident, ...] = ()
    notices: tuple[Notice, ...] = ()
    attempts_left: int = 0
    shared: tuple[str, ...] = ()
    saved_at: float | None = None
    saves: tuple[HeldSave, ...] = ()
    hears: tuple[str, ...] = ()
    label: Label = field(default_factory=Label)
    gpu_memory: int | None = None
    slot: int = 0
    queued: bool = False
    waiting: Waiting | None = None
    from_save: int | None = None
    cancelled: bool = False
    after: tuple[str, ...] = ()
    elsewhere: bool = False
    torch: dict[str, str] | None = None
    updated: float = 0.0
    alive: bool = False
    format: int = FORMAT

    def __post_init__(self) -> None:
        """Refuse what the operator cannot work with, whatever a node sends."""
        times = [self.created, *(time or 0 for attempt in self.attempts for time in (attempt.started, attempt.ended))]
        if not all(0 <= time < _END_OF_TIME for time in times):
            raise Malformed("a time is out of range")
        if not self.nodes or any(attempt.number < 1 for attempt in self.attempts):
            raise Malformed("a run has no node, or an attempt has no number")
        if "/" in self.run + self.job + self.node:
            raise Malformed("a name is a path")

    @property
    def folder(self) -> str:
        return folder_name(self.run, self.generation, self.node)

    @property
    def committed(self) -> bool:
        """Whether the run goes ahead even if its operator leaves now."""
        return self.launched or self.queued

    @property
    def abandoned(self) -> bool:
        """Whether the keeper died while the run went on, so that a new one could take its place."""
        return self.launched and self.phase == "ended" and not self.outcome

    @property
    def attempt(self) -> int:
        return self.attempts[-1].number if self.attempts else 0


@dataclass(frozen=True)
class RecordChanges:
    """Records that are new or have changed. `complete` is False while more of the same change follows."""

    records: tuple[Record, ...] = ()
    removed: tuple[str, ...] = ()
    complete: bool = True


def folder_name(run: str, generation: int, node: str) -> str:
    """The name of a keeper's folder. Run ids begin with the time, so these names sort from old to new."""
    return f"{run}.{generation}.{node}"
