"""What a keeper tells its launcher, a line of JSON each, and what else the two agree on. Both ends import this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

LARGEST_PACKET = 1 << 20
"""Between a waiting Python and those who hold it."""
HASH_SEED = "0"
"""Every rank's PYTHONHASHSEED, unless the user sets one. A fork cannot draw its own, so no rank does."""
KEPT_SOURCES, OUTDATED_SOURCES = "sources", "outdated.json"
"""Beside the pipes: the copies of a plain run's first files, and the list of those that a retry must read."""


def written_mark(workdir: str, run: str, path: str) -> str:
    """What exists once the run has changed the kept file `path` itself. Nodes that share a workdir see each other's."""
    return f"{workdir}/.rankdeck/written-{run}/{path}"


@dataclass(frozen=True)
class Order:
    """`check` has a container prove that it has `address` and reaches `peers`. `daemon` is mpirun's `shell_line`.

    `start` has the rest: `argv` is the launcher's command line, which ends with `command`, the user's own words.
    """

    do: Literal["check", "start", "daemon"]
    address: str = ""
    peers: tuple[tuple[str, str, int], ...] = ()
    shell_line: str = ""
    argv: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    in_python: bool = True
    env: dict[str, str] = field(default_factory=dict)
    ranks: tuple[int, ...] = ()
    node_rank: int = 0
    workdir: str = ""
    scratch: str = ""
    interface: str = ""
