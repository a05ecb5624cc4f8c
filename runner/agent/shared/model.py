"""A save, and what keepers tell each other about their shared paths."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

Stage = Literal["opening", "training", "closing"]
"""Before an attempt, during it, and after the run's last one."""
Ending = Literal["finished", "stepped", "raised", "killed", "lost"]
"""How a node's ranks ended. `finished` is exit status 0. With `stepped` they failed, but had stepped since they last
wrote. With `lost` the keeper died too, as in a power failure."""
Reason = Literal["previous", "finite-loss", "earlier-run", "maybe-not-resumed", "set-back", "not-resumed", "before-nan"]
"""Why a save is kept beside the newest."""


class CopyFailed(Exception):
    """Copying cannot go on at `node`, for a reason that the user can act on."""

    def __init__(self, node: str, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason = node, reason


@dataclass(frozen=True)
class File:
    """One version of a file, link or folder. `mtime` is in microseconds on the writer's clock, and copies keep it."""

    size: int
    mtime: int
    mode: int = 0o644
    link: str = ""
    writer: str = ""
    folder: bool = False

    @property
    def has_contents(self) -> bool:
        return not (self.link or self.folder)

    def looks_like(self, other: "File | None") -> bool:
        if not other or (self.size, self.link, self.folder) != (other.size, other.link, other.folder):
            return False
        early, late = sorted((self.mtime, other.mtime))
        # A Windows drive under WSL2 keeps only the whole seconds of a copy's time.
        return early in (late, late - late % 1_000_000)

    def blob(self, path: str) -> str:
        """The name of its contents in every store."""
        return hashlib.sha256(ascii((path, self.size, self.mtime, self.link, self.writer)).encode()).hexdigest()[:32]


@dataclass(frozen=True, order=True)
class Version:
    """Orders saves without any node's clock. `epoch` rises with each attempt that saves, `number` with each change."""

    epoch: int = 0
    number: int = 0
    id: str = ""


@dataclass(frozen=True)
class Shape:
    """What the script wrote for one save: how many files of each series, and the series that each node wrote last."""

    counts: dict[str, int] = field(default_factory=dict)
    last: tuple[str, ...] = ()


@dataclass(frozen=True)
class Save:
    """The whole contents of the shared paths at one moment. `ancestors` are the ids of the versions before it.

    A change that brings no checkpoint, such as a new picture, gives a new `version` of the same save. All the fields
    from `number` on then stay as they are. `checkpoint` is the file or folder to resume from.
    `launch` is the last launch that began with empty paths or from an earlier save, which it must do only once.
    """

    version: Version = Version()
    ancestors: tuple[str, ...] = ()
    files: dict[str, File] = field(default_factory=dict)
    members: tuple[str, ...] = ()
    number: int = 0
    run: str = ""
    step: int | None = None
    time: float = 0.0
    writers: tuple[str, ...] = ()
    shape: Shape = field(default_factory=Shape)
    checkpoint: str = ""
    launch: str = ""

    def belongs_to(self, run: str, attempt: int) -> bool:
        """Whether `run` made it. Saves were once stored without their run, and then only a first attempt has none."""
        return self.run == run if self.run else attempt > 1

    @property
    def blobs(self) -> set[str]:
        return {file.blob(path) for path, file in self.files.items() if file.has_contents}


@dataclass(frozen=True)
class Change:
    """How a path differs from the save that its node holds. `file` is None where it was deleted.

    `whole` is None for a format that does not show it, and `needs` are the files beside it that it refers to.
    `step` is the number of steps that the ranks had taken when it was written.
    A `loose` file, such as a log, belongs to no save: any version of it may travel with the next one.
    """

    file: File | None
    whole: bool | None = None
    needs: tuple[str, ...] = ()
    open: bool = False
    step: int = 0
    loose: bool = False
    by_script: bool = True


@dataclass(frozen=True)
class Ranks:
    """What one node's ranks have told their keeper in this attempt.

    `steps` is the count of the one that has taken the fewest. `answers` are their counts at their first step after the
    leader's question, once all have answered; `saw_same` says that the files were then as they were at the question,
    and `removed_since` that the script has deleted or moved one since.
    Before their first step they `read` these shared files, and `restored` says that an optimizer had state by then.
    They are `waiting` for these paths to be copied, where "" is all of them.
    """

    steps: int = 0
    answers: tuple[int, ...] | None = None
    saw_same: bool = False
    removed_since: bool = False
    failed: bool = False
    read: tuple[str, ...] = ()
    restored: bool = False
    waiting: tuple[str, ...] = ()
    finite_losses: int = 0
    loss_is_nan: bool = False


@dataclass(frozen=True)
class Look:
    """One member's shared paths right now. `disk` is the first member that has the very same folder.

    `ending` and `trained_with` describe its last attempt, until what that wrote has been dealt with.
    `first_step` is the step that the attempt resumed from, and `held` are the numbers of the saves in its store.
    """

    version: Version
    disk: str
    changes: dict[str, Change] = field(default_factory=dict)
    ranks: Ranks = Ranks()
    ending: Ending | None = None
    trained_with: tuple[str, ...] = ()
    first_step: int = 0
    held: tuple[int, ...] = ()


@dataclass(frozen=True)
class Lessons:
    """What the leader tells every member to remember.

    That is the step that the attempt resumed from, the save to `keep` for each `Reason`, and the series
    that count as logs.
    """

    first_step: int = 0
    keep: dict[str, int] = field(default_factory=dict)
    moving: tuple[str, ...] = ()


@dataclass(frozen=True)
class Call:
    """A request to a member. `files` are those to act on. For `adopt`, they are those that the member wrote itself.

    `describe` asks for the save `number`, or for the newest.
    """

    do: Literal[
        "look",
        "describe",
        "capture",
        "question",
        "adopt",
        "release",
        "set-aside",
        "finish",
        "fetch-early",
        "send",
        "send-early",
        "await-end",
    ]
    attempt: int = 0
    members: tuple[str, ...] = ()
    stage: Stage = "training"
    files: dict[str, File] = field(default_factory=dict)
    save: Save | None = None
    sources: tuple[str, ...] = ()
    number: int | None = None
    lessons: Lessons | None = None


@dataclass(frozen=True)
class Answer:
    problem: str = ""
    look: Look | None = None
    save: Save | None = None
    files: dict[str, File] = field(default_factory=dict)
