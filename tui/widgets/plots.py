"""Plots in two columns. They come after the view's first paint, a few with each tick, so that no key waits."""

import itertools
import time
from collections.abc import Sequence

from ..render.charts import Chart
from ..render.line import Line
from ..render.plot import framed, plotted
from .painted import Painted

_TICK_SECONDS = 0.006


class Plots(Painted):
    def __init__(self) -> None:
        super().__init__()
        self._charts: Sequence[Chart] = ()
        self._pictures: dict[int, tuple[Chart, list[Line]]] = {}
        self._turn = 0

    def show(self, charts: Sequence[Chart]) -> None:
        if len(charts) != len(self._charts):
            self.clear()
        self._charts, self.display = charts, bool(charts)
        if not self._pictures:
            self.repaint()

    def clear(self) -> None:
        self._pictures, self._turn = {}, 0

    def reflow(self) -> None:
        self.clear()
        self.repaint()

    def advance(self) -> None:
        began, before = time.monotonic(), dict(self._pictures)
        for _ in self._charts if self.area else ():
            at, self._turn = self._turn, (self._turn + 1) % len(self._charts)
            chart, (width, height) = self._charts[at], self._size_of(at)
            if at not in before or before[at][0] is not chart:
                self._pictures[at] = chart, framed(chart, plotted(chart, width - 4, height - 2), width, height)
            if time.monotonic() - began > _TICK_SECONDS:
                break
        if any(picture is not before.get(at) for at, picture in self._pictures.items()):
            self.repaint()

    def _size_of(self, at: int) -> tuple[int, int]:
        (row, column), rows = divmod(at, 2), (len(self._charts) + 1) // 2
        width, height = self.area
        return max(8, (width + column) // 2), max(2, (height + row) // rows)

    def visible_lines(self) -> list[Line]:
        pictures = [
            self._pictures[at][1] if at in self._pictures else framed(chart, [], *self._size_of(at))
            for at, chart in enumerate(self._charts)
        ]
        pairs = (zip(*pictures[at : at + 2], strict=True) for at in range(0, len(pictures), 2))
        return [list(itertools.chain(*halves)) for pair in pairs for halves in pair]
