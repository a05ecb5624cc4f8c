"""Several runs' curves in one plot, over the settings in which they differ. It follows them as they train."""

import contextlib

from textual.app import ComposeResult
from textual.worker import Worker

from ...runner.runs.comparison import Ranking, figure_names, ranked
from ...runner.runs.logs import read_log
from ...runner.runs.merged import Run
from ...runner.runs.progress import TrainingProgress
from ..render import history
from ..render.charts import figure_title
from ..render.plot import CURVE_ROLES
from ..widgets.lines import Page
from .ui import Selected
from .view import View


class CompareView(View):
    """It opens over History, which goes on reading each run's last figures."""

    NAME = "Compare"
    NEEDS_RUN = True
    KEYS = ("figure", "smooth")
    HINTS = ("back", "figure", "smooth")
    AUTO_FOCUS = "#settings"

    def __init__(self) -> None:
        super().__init__()
        self._plot, self._table = Page("curves", "panel"), Page("settings", "panel", pinned=1)
        self._plot.can_focus = False
        self._names: set[str | None] = set()
        """The ids of the runs, and that of their sweep if it was chosen whole: its retries then join in."""
        self._followed: dict[str, tuple[TrainingProgress, Worker[None]]] = {}

    def body(self) -> ComposeResult:
        yield from (self._plot, self._table)

    def enter(self, selected: Selected) -> None:
        super().enter(selected)
        self._names = {run.label.sweep if selected.is_sweep else run.id for run in selected.all_runs}

    def leave(self) -> None:
        self._follow([])

    def figure_names(self) -> set[str]:
        return figure_names(self._ranking().progress.values())

    def _ranking(self) -> Ranking:
        runs = [run for run in self.state.runs if run.id in self._names or run.label.sweep in self._names]
        return ranked(runs, self.state.results.last, self.state.results.figure)

    def _follow(self, runs: list[Run]) -> None:
        """Read the logs of `runs`, and of no others. One that has been resumed is read anew."""
        wanted = {run.id: run for run in runs}
        for name, (_, reading) in list(self._followed.items()):
            if name not in wanted or (reading.is_finished and not wanted[name].over):
                self._followed.pop(name)[1].cancel()
        for name in wanted.keys() - self._followed.keys():
            training = TrainingProgress()
            self._followed[name] = training, self.ui.spawn("Reading the log", self._read(name, training))

    async def _read(self, run_id: str, training: TrainingProgress) -> None:
        async with contextlib.aclosing(read_log(self.state.cluster, run_id, follow=True, with_events=True)) as batches:
            async for batch in batches:
                training.skim(batch)
                await self.state.pacer.pause()

    def draw(self) -> None:
        ranking, smooth = self._ranking(), self.state.results.smooth
        self._follow(best := ranking.runs[: len(CURVE_ROLES)])
        rows = history.settings_table(ranking, self.app.size.width - 4)
        self._table.styles.height = min(len(rows), self.app.size.height // 2 - 3) + 2
        self._table.set_title([("Best first", "")])
        self._table.show(lambda width: rows)
        of_some = f" of the best {len(best)}" if len(best) < len(ranking.runs) else ""
        self._plot.set_title([(figure_title(ranking.by) + of_some + " · smoothed" * smooth, "")])
        drawn = [self._followed[run.id][0].curve(ranking.by) for run in best]
        self._plot.show(lambda width: history.curves(ranking, drawn, smooth, width, self._plot.area.height))
