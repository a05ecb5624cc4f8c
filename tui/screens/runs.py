"""Past and present runs, with their attempts."""

import time

from textual.app import ComposeResult

from ...runner.runs.log_selection import Choice
from ...runner.runs.merged import Run
from ..render import run as run_text
from ..widgets.lines import Table
from ..widgets.prompt import Prompt
from .logs import LogsView
from .view import View


class RunsView(View):
    NAME = "History"
    KEYS = ("open", "filter")
    HINTS = ("back", "open", "logs", "findings", "filter", "start", "stop", "restart")

    def __init__(self) -> None:
        super().__init__()
        self._table, self._prompt = Table("runs", "panel"), Prompt()
        self._rows: list[tuple[str, int | None]] = []
        self._wanted = ""

    @property
    def run(self) -> Run | None:
        return self.deck.run_by_id(self._rows[self._table.cursor][0]) if self._rows else None

    def body(self) -> ComposeResult:
        yield from (self._table, self._prompt)

    def draw(self) -> None:
        words = self._wanted.lower().split()
        runs = [run for run in self.deck.runs if all(w in f"{run.job} {run.id} {run.state}".lower() for w in words)]
        self._rows, (heading, *lines) = run_text.history(runs, time.time(), self.app.size.width)
        self._table.show_rows(heading, self._rows, lines.__getitem__, "No run fits." if words else "No run yet.")
        self._table.set_title([(f"History · {len(runs)}" + f" · /{self._wanted}" * bool(words), "")])

    def action_open(self) -> None:
        if self._rows and self._rows[self._table.cursor][1]:
            self.action_logs()
        else:
            self.action_run()

    def action_logs(self) -> None:
        if run := self.run:
            self.deck.watch(run.id)
            self.app.show(LogsView).lines.choose(Choice(attempt=self._rows[self._table.cursor][1]))

    def action_findings(self) -> None:
        if run := self.run:
            self.deck.watch(run.id)
        super().action_findings()

    def action_filter(self) -> None:
        self._prompt.open("Filter by job, id or state", self._wanted, self._filter, live=True)

    def _filter(self, wanted: str) -> None:
        self._wanted = wanted.strip()
        self.tick(True)

    def action_back(self) -> None:
        if self._wanted:
            self._filter("")
        else:
            super().action_back()
