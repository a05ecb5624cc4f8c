"""Past and present runs, with their attempts."""

import time

from textual.app import ComposeResult

from ...runner.runs.merged import Run
from ..render import run as run_text
from ..widgets.lines import Table
from ..widgets.prompt import Prompt
from .ui import Selected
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
        return self.state.run_by_id(self._rows[self._table.cursor][0]) if self._rows else None

    @property
    def selected(self) -> Selected:
        return Selected(self.run, attempt=self._rows[self._table.cursor][1] if self._rows else None)

    def body(self) -> ComposeResult:
        yield from (self._table, self._prompt)

    def draw(self) -> None:
        words = self._wanted.lower().split()
        runs = [run for run in self.state.runs if all(w in f"{run.job} {run.id} {run.state}".lower() for w in words)]
        self._rows, (heading, *lines) = run_text.history(runs, time.time(), self.app.size.width)
        self._table.show_rows(heading, self._rows, lines.__getitem__, "No run fits." if words else "No run yet.")
        title = f"History · {len(runs)}"
        self._table.set_title([(f"{title} · /{self._wanted}" if words else title, "")])

    def action_open(self) -> None:
        self.ui.act("logs" if self.selected.attempt else "run", self.selected)

    def action_findings(self) -> None:
        if run := self.run:
            self.state.watch(run.id)
        self.ui.act("findings", self.selected)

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
