"""Several runs' loss curves in one plot, over the settings in which they differ."""

import contextlib

from textual.app import ComposeResult

from ...runner.runs.comparison import rank_runs
from ...runner.runs.logs import read_log
from ...runner.runs.merged import Run
from ...runner.runs.progress import TrainingProgress
from ..render import comparison
from ..render.line import Line, paragraph
from ..render.plot import CURVE_ROLES
from ..state.work import Work
from ..widgets.lines import Page
from .loading import LoadingView
from .ui import Selected


class CompareView(LoadingView):
    NAME = "Compare"
    DOING = "Reading the logs"
    NEEDS_RUN = True
    KEYS = ("again",)
    HINTS = ("back", "again")
    AUTO_FOCUS = "#settings"

    def __init__(self) -> None:
        super().__init__()
        self._plot, self._table = Page("curves", "panel"), Page("settings", "panel", pinned=1)
        self._plot.can_focus = False
        self._runs: list[Run] = []
        self._losses: dict[str, float | None] = {}
        self._trainings: list[TrainingProgress] = []

    def body(self) -> ComposeResult:
        yield from (self._plot, self._table)

    def enter(self, selected: Selected) -> None:
        self._runs, self._losses, self._trainings = list(selected.all_runs), {}, []
        super().enter(selected)

    async def load(self, work: Work) -> None:
        cluster, runs = self.state.cluster, [self.state.run_by_id(run.id) or run for run in self._runs]
        ranking = await rank_runs(cluster, runs, "loss")
        runs, losses, trainings = ranking.runs, ranking.values, []
        for run in runs[: len(CURVE_ROLES)]:
            trainings.append(training := TrainingProgress())
            async with contextlib.aclosing(read_log(cluster, run.id)) as batches:
                async for batch in batches:
                    training.skim(batch)
                    await self.state.pacer.pause()
        self._runs, self._losses, self._trainings = runs, losses, trainings

    def draw(self) -> None:
        rows = comparison.settings_table(self._runs, self._losses, len(self._trainings))
        height = min(len(rows), self.app.size.height // 3)
        self._table.styles.height = height + 2
        self._table.set_title([("Best first", "")])
        self._table.show(lambda width: rows)
        more = len(self._runs) > len(self._trainings) > 0
        self._plot.set_title([(f"Loss of the best {len(self._trainings)}" if more else "Loss", "")])
        self._plot.show(self._curves)

    def _curves(self, width: int) -> list[Line]:
        if not self._trainings:
            return paragraph(self.pending(), width, "muted")
        return comparison.loss_curves(self._trainings, width, self._plot.area.height)
