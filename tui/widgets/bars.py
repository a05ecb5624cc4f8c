"""Strips one line high: the header, the tabs, the progress of work and the key hints."""

from collections.abc import Sequence

from textual import events

from ..render.line import Line, length
from .painted import Painted


class Bar(Painted):
    """Pieces side by side. Clicking one runs its action, if it has one, on the view."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._pieces: Sequence[tuple[Line, str | None]] = ()

    def show(self, pieces: Sequence[tuple[Line, str | None]]) -> None:
        if pieces != self._pieces:
            self._pieces = pieces
            self.repaint()

    def visible_lines(self) -> list[Line]:
        return [[span for line, _ in self._pieces for span in line]]

    async def on_click(self, event: events.Click) -> None:
        end = self.gutter.left
        for line, action in self._pieces:
            start, end = end, end + length(line)
            if action and start <= event.x < end:
                await self.screen.run_action(action)
