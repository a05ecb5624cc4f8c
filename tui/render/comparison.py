"""Runs side by side: their curves, and a table whose colours are the plot's legend."""

import os
import re
from collections.abc import Mapping, Sequence

from ...runner.runs.comparison import Ranking
from ...runner.runs.last_progress import LastProgress
from ...runner.runs.metrics import LOSS, Curve
from .charts import NO_LOSS, Chart, series_of
from .line import UNKNOWN, Line, Span, length, paragraph, table
from .plot import CURVE_ROLES, plotted
from .run import badge, state_word
from .units import figure

_LONG_VALUE = 12


def curves(ranking: Ranking, drawn: Sequence[Curve], smooth: bool, width: int, height: int) -> list[Line]:
    empty = NO_LOSS if ranking.by == LOSS else f"None of these runs has printed {ranking.by} yet."
    return plotted(Chart("", [series_of(curve, smooth) for curve in drawn], empty=empty), width, height)


def result(last: LastProgress, name: str) -> str:
    value = last.value(name)
    return figure(value) if value is not None else "NaN" if last.diverged else UNKNOWN


def shortened(settings: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    """Each run's settings, with `…` for the start that long values have in common, such as a folder."""
    short = {run: dict(own) for run, own in settings.items()}
    for name in {name for own in settings.values() for name in own}:
        values = [own[name] for own in settings.values() if name in own]
        common = re.match(r".*[/_ -]", os.path.commonprefix(values))  # noqa: RUF071 - these are texts
        if common and len(values) > 1 and max(map(len, values)) > _LONG_VALUE:
            for own in (own for own in short.values() if name in own):
                own[name] = "…" + own[name][common.end() :]
    return short


def settings_table(ranking: Ranking, width: int) -> list[Line]:
    """The settings are columns where those fit into `width`, and else stand under each run."""
    heading = ["   RUN", "LOSS" if ranking.by == LOSS else ranking.by, "STATE"]
    names = list(dict.fromkeys(name for own in ranking.differing.values() for name in own))
    rows: dict[str, list[str | Span]] = {}
    for position, run in enumerate(ranking.runs):
        title, last = f"{run.id[-4:]} {run.label.name or ''}".rstrip(), ranking.progress[run.id]
        legend: Span = (f"━━ {title}", CURVE_ROLES[position]) if position < len(CURVE_ROLES) else (f"   {title}", "")
        rows[run.id] = [legend, result(last, ranking.by), badge(state_word(run, last))]
    for settings in (ranking.differing, shortened(ranking.differing)):
        whole = [[*row, *(settings[run].get(name, UNKNOWN) for name in names)] for run, row in rows.items()]
        if max(map(length, lines := table([*heading, *names], whole, right=(1,)))) <= width:
            return lines
    top, *firsts = table(heading, rows.values(), right=(1,))
    lines = [top]
    for run_id, first in zip(rows, firsts, strict=True):
        lines += [first, *paragraph(" ".join(map("=".join, settings[run_id].items())), width, "", ("   ", ""))]
    return lines
