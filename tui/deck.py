"""What the views show: the cluster's latest snapshots, their history, and what the user has chosen."""

import dataclasses
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NamedTuple

from textual.notifications import SeverityLevel
from textual.worker import Worker

from ..runner.doctor.live import live_findings
from ..runner.findings import Finding, by_urgency
from ..runner.nodes.cluster import Cluster
from ..runner.nodes.snapshot import NodeState
from ..runner.runs.merged import Run, runs
from .feed import Feed, Pacer
from .history import History
from .render.findings import sentence

if TYPE_CHECKING:
    from ..runner.doctor.examine import Examination
    from ..runner.network.port_monitor import PortMonitor

KEPT_FEEDS = 4
READINGS_INTERVAL = 1.0
Spawn = Callable[[str, Coroutine[Any, Any, None]], Worker[None]]


class Notice(NamedTuple):
    title: str
    text: str
    severity: SeverityLevel


class ScreenState:
    def __init__(self, cluster: Cluster, spawn: Spawn) -> None:
        self.cluster = cluster
        self.nodes: dict[str, NodeState] = {}
        self.history: dict[str, History] = {}
        self.runs: list[Run] = []
        self.findings: list[Finding] = []
        self.left_out: set[str] = set()
        self.narrowed: set[str] = set()
        """The jobs that were last launched from here with nodes left out."""
        self.ports: PortMonitor | None = None
        self.examination: Examination | None = None
        self.launch_findings: list[Finding] = []
        self.config_problem: Finding | None = None
        self.pacer = Pacer()
        self._spawn = spawn
        self._watched: str | None = None
        self._feeds: dict[str, tuple[Feed, Worker[None]]] = {}
        self._notices: list[Notice] = []
        self._told: set[tuple[str, str | None]] = set()
        self._records: list[object] = []
        self._presence: list[object] = []
        self._dirty = True
        self._read_at = 0.0

    def note_change(self) -> None:
        self._dirty = True

    @property
    def run(self) -> Run | None:
        """The run that the keys act on: the one chosen, else the newest that trains, else the newest."""
        return self.run_by_id(self._watched) or next(iter([*self.live_runs, *self.runs]), None)

    @property
    def live_runs(self) -> list[Run]:
        return [run for run in self.runs if run.live]

    def run_by_id(self, run_id: str | None) -> Run | None:
        return next((run for run in self.runs if run.id == run_id), None)

    def watch(self, run_id: str | None) -> None:
        self._watched = run_id
        self.redraw_soon()

    def redraw_soon(self) -> None:
        self._read_at = 0.0

    def feed(self, run: Run) -> Feed:
        """The run's log, which is read from the first call on. Only the latest few are kept."""
        if not (kept := self._feeds.pop(run.id, None)):
            feed = Feed(run.id)
            kept = feed, self._spawn("Reading the log", feed.follow(self.cluster, self.pacer))
        self._feeds[run.id] = kept
        if len(self._feeds) > KEPT_FEEDS:
            self._drop_feed(next(iter(self._feeds)))
        return kept[0]

    def _drop_feed(self, run_id: str) -> None:
        if kept := self._feeds.pop(run_id, None):
            kept[1].cancel()
            kept[0].store.close()

    def close(self) -> None:
        for run_id in list(self._feeds):
            self._drop_feed(run_id)

    def refresh(self) -> bool:
        """Whether to draw again: at once when a node or a run changes state, else once a second."""
        changed = False
        if self._dirty:
            self._dirty = False
            self.nodes = self.cluster.nodes
            self.history = {name: self.history.get(name) or History() for name in self.nodes}
            for name, node in self.nodes.items():
                self.history[name].note(node)
            presence: list[object] = [(name, node.online, node.down) for name, node in self.nodes.items()]
            records: list[object] = list(self.cluster.records())
            if changed := (presence, records) != (self._presence, self._records):
                self._presence, self._records = presence, records
                self._take_runs()
        if not changed and time.monotonic() - self._read_at < READINGS_INTERVAL:
            return False
        self._read_at = time.monotonic()
        self._take_findings()
        return True

    def take_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def _take_runs(self) -> None:
        before = {run.id: run for run in self.runs}
        watched = self.run
        # One that is only being prepared may yet come to nothing.
        self.runs = [run for run in runs(self.cluster) if any(seen.record.launched for seen in run.reports)]
        for run in self.runs:
            if run.id in before and run.over and not before[run.id].over:
                self._announce_end(run)
            elif run.id not in before and run.live and not (watched and watched.live):
                self._watched = None
            # A node that was away brings lines that were missed.
            read = run.id in self._feeds and self._feeds[run.id][0].complete
            if read and _logs_in_sight(run) - _logs_in_sight(before.get(run.id, run)):
                self._drop_feed(run.id)
        if watched and watched.live and not self._watched:
            self._watched = watched.id

    def _announce_end(self, run: Run) -> None:
        failed = run.state == "failed"
        cause = sentence(run.findings[0]) if failed and run.findings else run.id
        self._notices.append(Notice(f"{run.job} {run.state}", cause, "error" if failed else "information"))

    def _take_findings(self) -> None:
        current = [finding for run in self.live_runs for finding in run.findings]
        current += [self._with_cost(finding) for node in self.nodes.values() for finding in live_findings(node)]
        current += self.ports.report.findings if self.ports and self.ports.report else ()
        found = [*filter(None, [self.config_problem]), *(self.run.findings if self.run else ()), *current]
        named = {(finding.id, finding.node) for finding in found}
        earlier = [*self.launch_findings, *(self.examination.findings if self.examination else ())]
        self.findings = by_urgency([*found, *(old for old in earlier if (old.id, old.node) not in named)])
        errors = [finding for finding in by_urgency(current) if finding.severity == "error"]
        if news := [finding for finding in errors if (finding.id, finding.node) not in self._told]:
            more = f" (and {len(news) - 1} more)" if len(news) > 1 else ""
            self._notices.append(Notice(news[0].id, sentence(news[0]) + more, "error"))
        self._told = {(finding.id, finding.node) for finding in errors}

    def _with_cost(self, finding: Finding) -> Finding:
        """A throttling GPU, with how long the others wait if it holds them up."""
        run = self.run
        if finding.id != "gpu-throttled" or not run or not run.live:
            return finding
        slow = self.feed(run).training.laggard
        if slow and any(view.rank == slow[0] and view.node == finding.node for view in run.ranks):
            return dataclasses.replace(finding, summary=f"{finding.summary}; others wait {slow[1]:.0%}")
        return finding


def _logs_in_sight(run: Run) -> set[str]:
    return {seen.record.folder for seen in run.reports if seen.reachable and seen.record.launched}
