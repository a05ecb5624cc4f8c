"""Runs side by side: their loss curves, and a table whose colours are the plot's legend."""

from collections.abc import Mapping, Sequence

from ...runner.runs.comparison import differing_settings
from ...runner.runs.merged import Run
from ...runner.runs.progress import TrainingProgress
from .charts import NO_LOSS, Chart, series_of
from .line import UNKNOWN, Line, Span, table
from .plot import CURVE_ROLES, plotted
from .run import badge, state_word
from .units import figure


def loss_curves(trainings: Sequence[TrainingProgress], width: int, height: int) -> list[Line]:
    return plotted(Chart("Loss", [series_of(training.losses) for training in trainings], empty=NO_LOSS), width, height)


def settings_table(runs: Sequence[Run], losses: Mapping[str, float | None], drawn: int) -> list[Line]:
    """The first `drawn` runs have a curve."""
    settings = differing_settings(runs)
    names = list(dict.fromkeys(name for run in runs for name in settings[run.id]))
    rows: list[list[str | Span]] = []
    for position, run in enumerate(runs):
        title, loss = f"{run.id[-4:]} {run.label.name or ''}".rstrip(), losses.get(run.id)
        legend: Span = (f"━━ {title}", CURVE_ROLES[position]) if position < drawn else (f"   {title}", "")
        values = (settings[run.id].get(name, UNKNOWN) for name in names)
        rows.append([legend, UNKNOWN if loss is None else figure(loss), badge(state_word(run)), *values])
    return table(["   RUN", "LOSS", "STATE", *names], rows, right=(1,))
