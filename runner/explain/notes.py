"""All that is remembered of the logs. Its size is bounded, however much is read."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_KEPT_OF_A_KIND = 256
_LINES_THAT_SHOW_RECOVERY = 10
"""After a crash, other ranks may print a few more steps before they notice."""

FACTS = {
    "wsl": (
        ("microsoft", "wsl", "desktop", "laptop", "mntc"),
        r"(?i:microsoft-standard)|/usr/lib/wsl|\bWSL2?\b|/mnt/c/|\b(?:DESKTOP|LAPTOP)-[A-Z0-9]{4,8}(?![A-Za-z0-9])",
    ),
    "windows": (("sitepackages", "windows"), r"\b[A-Za-z]:\\\w|site-packages\\|not supported in Windows"),
    "container": (("nccl", "host"), r"(?:^|\s)[0-9a-f]{12}:\d+:\d+ \[|host\s+: [0-9a-f]{12}$"),
    "interfaces": (("using",), r"(?:Bootstrap|NET/Socket) ?: Using .*"),
    "master": (("master", "endpoint"), r"(?i)(?:master[_-]addr|rdzv[_-]endpoint)\W{1,12}\d+\.\d+\.\d+\.\d+"),
    "real-interface": (("socketifname",), r"SOCKET_IFNAME(?:=| set[a-z ]* to )[\"'=]*(?:en|wl|bond|ib)\w*"),
    "blackwell": (("rtx", "blackwell", "sm"), r"(?i)RTX[ _-]?50[5-9]0|Blackwell|\bsm_120\b"),
    "nccl-version": (("nccl",), r"(?i)nccl(?:[_-]cu\d+)?\W{0,3}(?:version\W{0,3})?2(?:\.|, )\d\d?(?:\.|, )\d\d?"),
    "ifname": (("socketifname",), r"NCCL_SOCKET_IFNAME set"),
    "local-peers": (("viapp", "nnodes"), r"via P2P|nNodes 1\b"),
    "one-machine": (
        ("node", "machine", "standalone", "localhost"),
        r"(?i)\b(?:nnodes|num_nodes|max_nodes|num_machines)\W{1,12}1(?![\d:])|--standalone|"
        r"WORLD INFO DICT: \{'localhost': \[[\d, ]+\]\}",
    ),
    "several-machines": (
        ("node", "machine", "vianet"),
        r"(?i)\b(?:nnodes|num_nodes|max_nodes|num_machines)\W{1,12}(?:[2-9]|1[\d:])|node_rank\W{1,3}[1-9]|via NET/",
    ),
    "c10d": (("rdzv", "rendezvous"), r"c10d_rendezvous_backend|dynamic_rendezvous|only used for static rdzv"),
    "static": (("rendezvous",), r"static_tcp_rendezvous|_env_rendezvous_handler"),
    "no-other-failure": (("nootherfailures",), r"<NO_OTHER_FAILURES>"),
    "random-id": (("runid",), r"generated a random run_id"),
    "environment": (("envs", "venv"), r"/envs/|venv/"),
}
"""Circumstances that favour one cause over another: words that lead to the line, and what it must then hold."""
_FACT_PATTERNS = {name: re.compile(pattern) for name, (_, pattern) in FACTS.items()}


@dataclass(eq=False)
class Log:
    """One node's part of one file."""

    node: str | None
    hosts: set[str] = field(default_factory=set)
    steps: int = 0
    """How many lines showed training going on."""
    advances: int = 0
    """The same, and lines that showed a connection made or work finished."""
    doing: str = ""
    """What it was last seen at: "preparing", "training" or "finished"."""
    ended_at: list[int] = field(default_factory=list)
    """`steps` at the most recent lines that said that the job had failed."""
    ranks: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Event:
    """Something that went wrong at one place in a log."""

    log: Log
    rank: str | None
    host: str | None
    order: int
    lines: list[str]
    certain: bool = False
    """The line was an error, not a warning or a remark."""
    uncaught: bool = False
    steps_before: int = 0
    advances_before: int = 0

    def happened_now(self) -> None:
        self.steps_before, self.advances_before = self.log.steps, self.log.advances

    @property
    def node(self) -> str | None:
        only_host = next(iter(self.log.hosts)) if len(self.log.hosts) == 1 else None
        return self.log.node or self.host or only_host

    def outlived(self, run_failed: bool) -> bool:
        """Whether the job went on afterwards, so that this was retried or handled."""
        if self.uncaught:
            return False
        if not self.certain:
            return self.log.advances > self.advances_before
        if not run_failed:
            return self.log.advances - self.advances_before >= 2
        end = next((steps for steps in self.log.ended_at if steps >= self.steps_before), self.log.steps)
        return end - self.steps_before >= _LINES_THAT_SHOW_RECOVERY


@dataclass(eq=False)
class Clue(Event):
    """A known phrase. `name` is a cause's id or a shared message's name."""

    name: str = ""
    text: str = ""
    """Squashed, and with the next few lines, into which a wrapped message goes on."""
    frames: str = ""
    """The traceback that led to it, squashed."""


@dataclass(eq=False)
class Raised(Event):
    """An exception, or a chain of them; `lines` is the traceback."""

    message: str = ""
    detail: str = ""
    """What NCCL gave as its "Last error", or the line that a message which ends in a colon goes on with."""
    clues: list[Clue] = field(default_factory=list)


E = TypeVar("E", bound=Event)


class Kept(Generic[E]):
    """The first distinct events and the latest one: a cause is near the start of the trouble or at the end."""

    def __init__(self) -> None:
        self.events: dict[Hashable, E] = {}

    def add(self, key: Hashable, event: E) -> E:
        """Keeps `event`, unless one with its key is still current. Returns the one that is kept."""
        known = self.events.get(key)
        if known is None or known.outlived(run_failed=True):
            if known is None and len(self.events) >= _KEPT_OF_A_KIND:
                self._make_room()
            known = self.events[key] = event
        known.certain |= event.certain
        known.uncaught |= event.uncaught
        known.happened_now()
        return known

    def _make_room(self) -> None:
        self.events = {key: old for key, old in self.events.items() if not old.outlived(run_failed=True)}
        while len(self.events) > _KEPT_OF_A_KIND * 3 // 4:
            self.events.popitem()


class Notes:
    def __init__(self) -> None:
        self.logs: list[Log] = []
        self.lines_read = 0
        self.run_failed = False
        self.raised: Kept[Raised] = Kept()
        self.errors: Kept[Event] = Kept()
        """Lines that state an error, but are no exception and not a launcher's report of one."""
        self.clues: dict[str, Kept[Clue]] = {}
        self.facts: dict[str, set[str]] = {}

    def note_facts(self, text: str) -> None:
        for name, pattern in _FACT_PATTERNS.items():
            if match := pattern.search(text):
                seen = self.facts.setdefault(name, set())
                if len(seen) < _KEPT_OF_A_KIND:
                    seen.add(match[0])

    def named(self, name: str) -> list[Clue]:
        return list(self.clues[name].events.values()) if name in self.clues else []

    @property
    def several_machines(self) -> bool:
        hosts = {host for log in self.logs for host in log.hosts}
        if "several-machines" in self.facts or len(hosts) > 1 or len({log.node for log in self.logs}) > 1:
            return True
        # Several files may be those of one machine's ranks.
        return len(self.logs) > 1 and "one-machine" not in self.facts

    @property
    def one_machine(self) -> bool:
        """Whether the logs say so. Most say neither this nor the opposite."""
        return "one-machine" in self.facts and not self.several_machines

    @property
    def trained(self) -> bool:
        return any(log.steps for log in self.logs)
