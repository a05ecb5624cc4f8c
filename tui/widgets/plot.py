"""A line plot in a panel. Importing this loads plotext, so only the views that plot do."""

import math

from textual.app import RenderResult
from textual.color import Color
from textual.content import Content
from textual_plotext import PlotextPlot

from ..look import locale_is_utf8
from ..render.charts import Chart
from ..render.line import flat
from ..render.units import figure

_COLOURS = (
    "primary",
    "success",
    "accent",
    "warning",
    "secondary",
    "foreground",
    "primary-darken-2",
    "success-darken-2",
)


class Plot(PlotextPlot):
    def __init__(self, title: str) -> None:
        super().__init__(classes="panel")
        self._chart = Chart(title, (), empty="")
        self._picture: tuple[object, RenderResult] = None, ""
        self.border_title = Content(flat(title))
        # The one theme of plotext that leaves the background alone.
        self.theme = "pro"

    def show(self, chart: Chart) -> None:
        if chart != self._chart:
            self._chart = chart
            self.border_title = Content(flat(chart.title))
            legend = [(f" ─ {label}", f"${_colour(at)}") for at, label in enumerate(chart.labels)]
            self.border_subtitle = Content.assemble(*legend)
            self.refresh()

    def render(self) -> RenderResult:
        subject = self._chart, self.size, self.app.theme
        if subject != self._picture[0]:
            self._picture = subject, self._plotted()
        return self._picture[1]

    def _plotted(self) -> RenderResult:
        chart, plot, size = self._chart, self.plt, self.size
        curves = [[point for point in curve if abs(point[1]) < 1e30] for curve in chart.curves]
        values = [y for curve in curves for _, y in curve]
        if not values or size.height < 2 or size.width < 16:
            return Content.styled(chart.empty * (not values), "dim")
        low, high = (0.0, max(chart.top, *values)) if chart.top else (min(values), max(values))
        if math.isclose(low, high, abs_tol=1e-12):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        places = [x for curve in curves for x, _ in curve]
        first, last = chart.span or (min(places), max(*places, min(places) + 1))
        plot.clear_figure()
        plot.frame(False)
        for at, curve in enumerate(curves):
            # More points than the dots across would only cost time.
            step = 1 + len(curve) * len(curves) // (4 * size.width)
            if points := curve[::-step][::-1]:
                colour = Color.parse(self.app.theme_variables[_colour(at)])
                marker = "braille" if locale_is_utf8() else "*"
                plot.plot(*zip(*points, strict=True), marker=marker, color=colour.rgb)
        plot.ylim(low, high)
        plot.xlim(first, last)
        heights = _spread(low, high, 3 if size.height > 6 else 2)
        plot.yticks(heights, [f"{figure(float(f'{y:.3g}')):>4} " for y in heights])
        ticks = _spread(first, last, 3 if size.width < 60 else 5)
        plot.xticks(ticks, [chart.x_label(x) for x in ticks])
        return super().render()


def _colour(position: int) -> str:
    return _COLOURS[position % len(_COLOURS)]


def _spread(low: float, high: float, count: int) -> list[float]:
    return [low + (high - low) * step / (count - 1) for step in range(count - 1)] + [high]
