"""A window on a log of any length.

It scrolls by itself: a ScrollView lays the whole screen out again whenever its content grows.
"""

import asyncio
import re
import time
from typing import ClassVar

from textual import events
from textual.binding import BindingType
from textual.geometry import clamp

from ...runner.runs.log_selection import Choice, Selection
from ...runner.runs.log_store import LogStore
from ...runner.runs.merged import Run
from ...runner.text import plural
from ..render.line import Line, joined
from ..render.log import MAX_NAME, Margin, describe, entry_rows
from ..state.feed import Feed, Pacer
from .lines import FAR, MOVES
from .painted import Painted

_NOTHING = LogStore()
_FLOOD_SECONDS = 0.35


class LogView(Painted, can_focus=True):
    """Shows a run's log. `top` is the first line in sight, or None while the view follows the end."""

    BINDINGS: ClassVar[list[BindingType]] = MOVES

    def __init__(self, pacer: Pacer) -> None:
        super().__init__(id="log", classes="panel")
        self.choice = Choice()
        self.top: int | None = None
        self.marked: int | None = None
        self.wrap = False
        self.search: re.Pattern[str] | None = None
        self._pacer = pacer
        self._feed: Feed | None = None
        self._selection: Selection | None = None
        self._margin = Margin()
        self._unseen: tuple[str, ...] = ()
        self._columns = 0
        self._marked_row: int | None = None
        self._painted: object = None
        self._painted_lines, self._painted_at = 0, 0.0

    @property
    def store(self) -> LogStore:
        return self._selection.store if self._selection else self._feed.store if self._feed else _NOTHING

    def attach(self, run: Run | None, feed: Feed | None) -> None:
        """Show the log of `run`. It is called on every tick, and is cheap when nothing has changed."""
        if feed is not self._feed:
            self._feed = feed
            self.choose(self.choice)
        state = run, self.store.version, feed and (feed.behind, feed.complete)
        # No one can read a flood, so it is drawn less often.
        flood = len(self.store) - self._painted_lines > max(20, self.area.height)
        resting = flood and (self._pacer.key_pending or time.monotonic() - self._painted_at < _FLOOD_SECONDS)
        if state != self._painted and not (resting and self._painted_at):
            self._painted, self._painted_lines, self._painted_at = state, len(self.store), time.monotonic()
            self._unseen = run.unseen if run else ()
            if run:
                names = min(MAX_NAME, max(map(len, run.nodes), default=1))
                self._margin = Margin(names, len(str(max(0, len(run.ranks) - 1))))
            self.repaint()

    def choose(self, choice: Choice) -> None:
        self.on_unmount()
        self._painted_at, self._columns = 0.0, 0
        self.choice, self.top, self.marked = choice, None, None
        if self._feed and choice != Choice():
            self._selection = Selection(self._feed.store, choice)
            self.run_worker(self._select(self._selection), group="selection")
        self.repaint()

    async def _select(self, selection: Selection) -> None:
        while self._selection is selection:
            await (self._pacer.pause() if selection.advance() else asyncio.sleep(0.05))

    def on_unmount(self) -> None:
        if self._selection:
            self._selection.store.close()
        self._selection = None

    def _rows(self, index: int) -> list[Line]:
        entry, shift = self.store[index], self._columns
        return entry_rows(entry, self._margin, self.area.width, wrap=self.wrap, shift=shift, search=self.search)

    def last_top(self) -> int:
        """The index of the top line when the view is scrolled to the end."""
        index, room = len(self.store), self.area.height
        if not self.wrap:
            return max(0, index - room)
        while index and (room := room - len(self._rows(index - 1))) >= 0:
            index -= 1
        return min(index, max(0, len(self.store) - 1))

    def visible_lines(self) -> list[Line]:
        rows: list[Line] = []
        self._marked_row = None
        first = self.last_top() if self.top is None else self.top
        for index in range(first, min(len(self.store), first + self.area.height)):
            if index == self.marked:
                self._marked_row = len(rows)
            rows += self._rows(index)
        self.set_title([(f"Log · {describe(self.choice)}", "")], self._status(first))
        return rows[: self.area.height] or [[(self._why_empty(), "muted")]]

    def extent(self) -> tuple[int, int]:
        return len(self.store) if self.top is None else self.top, len(self.store)

    def selected_row(self) -> int | None:
        return self._marked_row

    def _why_empty(self) -> str:
        if not self._feed:
            return "What the ranks print appears here."
        if missing := self._missing():
            return f"The lines of {missing} are out of reach."
        if self._selection and len(self._feed.store):
            return "No such lines."
        return "The run printed nothing." if self._feed.complete else "Waiting for output…"

    def _missing(self) -> str:
        names = [node for node in self._unseen if node in self.choice.nodes or not self.choice.nodes]
        return ", ".join(names) if len(names) < 3 else plural(len(names), "node")

    def _status(self, first: int) -> Line:
        count, selection = len(self.store), self._selection
        if not self._feed or not count:
            return []
        parts: list[Line] = [[(f"{missing} out of sight", "warning")]] if (missing := self._missing()) else []
        if self._feed.behind or (selection and selection.source.finished - selection.done > 5000):
            parts.append([("catching up", "warning")])
        if self.top is not None:
            parts += [[("paused", "warning")], [(f"line {first + 1:,} of {count:,}", "muted")]]
        else:
            lines = plural(count, "line")
            parts.append([(lines if self._feed.complete else f"following · {lines}", "muted")])
        return joined(parts)

    def go_to(self, index: int) -> None:
        self.marked = index
        self.top = clamp(index - (0 if self.wrap else self.area.height // 3), 0, self.last_top())
        self.repaint()

    def toggle_follow(self) -> None:
        self.top = self.last_top() if self.top is None else None
        self.repaint()

    def action_move(self, lines: int) -> None:
        last = self.last_top()
        wanted = (last if self.top is None else self.top) + lines
        self.top = None if wanted > last or lines == FAR else max(0, wanted)
        self.repaint()

    def action_page(self, pages: int) -> None:
        in_sight = len(self.store) - self.last_top() if self.wrap else self.area.height
        self.action_move(pages * max(1, in_sight - 1))

    def action_sidestep(self, columns: int) -> None:
        self._columns = max(0, self._columns + columns)
        self.repaint()

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.action_move(3)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.action_move(-3)
