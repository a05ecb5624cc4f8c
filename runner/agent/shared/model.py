"""A save, and what keepers tell each other about their shared paths."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

Stage = Literal["opening", "training", "closing"]
"""Before an attempt, during it, and after the run's last one."""


class CopyFailed(Exception):
    """Copying cannot go on at `node`, for a reason that the user can act on."""

    def __init__(self, node: str, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason = node, reason


@dataclass(frozen=True)
class File:
    """One version of a file or link. `mtime` is in microseconds on the writer's clock, and every copy keeps it."""

    size: int
    mtime: int
    mode: int = 0o644
    link: str = ""
    writer: str = ""
    save: int = 0
    """The number of the save that brought it."""

    def looks_like(self, other: "File | None") -> bool:
        return other is not None and (self.size, self.mtime, self.link) == (other.size, other.mtime, other.link)

    def blob(self, path: str) -> str:
        """The name of its contents in every store."""
        return hashlib.sha256(ascii((path, self.size, self.mtime, self.link, self.writer)).encode()).hexdigest()[:32]


@dataclass(frozen=True, order=True)
class Version:
    """Orders saves without any node's clock.

    `epoch` rises with each attempt that saves, and `number` with each save.
    """

    epoch: int = 0
    number: int = 0
    id: str = ""


@dataclass(frozen=True)
class Save:
    """The whole contents of the shared paths at one moment.

    `time` and `writers` are those of the last save that brought a checkpoint. `members` trained when it was made.
    """

    version: Version = Version()
    parent: Version = Version()
    files: dict[str, File] = field(default_factory=dict)
    members: tuple[str, ...] = ()
    writers: tuple[str, ...] = ()
    time: float = 0.0

    @property
    def blobs(self) -> set[str]:
        return {file.blob(path) for path, file in self.files.items()}


@dataclass(frozen=True)
class Change:
    """How a path differs from the save that its node holds. `file` is None where it was deleted.

    `whole` is None for a format that does not show it. `needs` are the files beside it that it refers to. `age` is
    the seconds since it last changed, `waited` those since it first did, and `rewrites` the finished versions seen.
    """

    file: File | None
    whole: bool | None = None
    needs: tuple[str, ...] = ()
    open: bool = False
    age: float = 0.0
    waited: float = 0.0
    rewrites: int = 0


@dataclass(frozen=True)
class Look:
    """One member's shared paths right now. `disk` is the first member that has the very same folder.

    `interrupted` are the members of its last attempt, if its ranks did not end well, and may have left half a save.
    """

    version: Version
    disk: str
    changes: dict[str, Change] = field(default_factory=dict)
    interrupted: tuple[str, ...] = ()
    rebooted: bool = False


@dataclass(frozen=True)
class Call:
    """`files` are those to act on, or for `adopt` the member's own that the save was made from."""

    do: Literal["look", "describe", "capture", "adopt", "finish", "fetch-early", "send", "send-early", "await-end"]
    attempt: int = 0
    members: tuple[str, ...] = ()
    stage: Stage = "training"
    files: dict[str, File] = field(default_factory=dict)
    save: Save | None = None
    sources: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answer:
    problem: str = ""
    look: Look | None = None
    save: Save | None = None
    files: dict[str, File] = field(default_factory=dict)
