"""Plots in two columns. A plot is slow to draw, so they come after the view's first paint, one a tick."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from textual.containers import Grid

from ..render.charts import Chart

if TYPE_CHECKING:
    from .plot import Plot

_ROUND_SECONDS = 2.0


class Plots(Grid):
    def __init__(self) -> None:
        super().__init__()
        self._plots: list[Plot] = []
        self._charts: Sequence[Chart] = ()
        self._turn = 0
        self._round_at = 0.0

    def show(self, charts: Sequence[Chart]) -> None:
        self._charts = charts
        self.display = bool(charts)

    def advance(self) -> None:
        if not self._charts or not self.size:
            return
        if len(self._plots) != len(self._charts):
            from .plot import Plot

            self.remove_children()
            self._plots, self._turn = [Plot(chart.title) for chart in self._charts], 0
            self.mount_all(self._plots)
        elif self._turn < len(self._plots):
            self._plots[self._turn].show(self._charts[self._turn])
            self._turn += 1
        elif time.monotonic() - self._round_at > _ROUND_SECONDS:
            self._turn, self._round_at = 0, time.monotonic()
