"""Scrolling text, and a table with a cursor. Both draw only the lines in sight."""

from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size, clamp
from textual.scroll_view import ScrollView

from ..render.line import BLANK, Line, clip, length
from .painted import Painted

FAR = 10**12
SIDESTEP = 8
AROUND_DIALOG = 7
MOVES: list[BindingType] = [
    Binding("down", "move(1)"),
    Binding("up", "move(-1)"),
    Binding("pagedown", "page(1)"),
    Binding("pageup", "page(-1)"),
    Binding("end", f"move({FAR})"),
    Binding("home", f"move({-FAR})"),
    Binding("right", f"sidestep({SIDESTEP})"),
    Binding("left", f"sidestep({-SIDESTEP})"),
]


class Page(Painted, ScrollView, can_focus=True):
    """Text that is laid out again for each width. Its first `pinned` lines do not scroll."""

    BINDINGS: ClassVar[list[BindingType]] = MOVES

    def __init__(self, id: str | None = None, classes: str | None = None, pinned: int = 0) -> None:
        super().__init__(id=id, classes=classes)
        self.pinned = pinned
        self.lines: Sequence[Line] = ()
        self._write: Callable[[int], Sequence[Line]] = lambda width: ()

    def show(self, write: Callable[[int], Sequence[Line]]) -> None:
        self._write = write
        if self.area:
            self.lines = write(self.area.width)
            self.virtual_size = Size(max(map(length, self.lines), default=0), len(self.lines))
            self.repaint()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return min(len(self._write(width)), max(1, viewport.height - AROUND_DIALOG))

    def reflow(self) -> None:
        self.show(self._write)

    def rewind(self) -> None:
        self.scroll_to(0, 0, animate=False, immediate=True)

    def visible_lines(self) -> list[Line]:
        top = self.scroll_offset.y
        return [*self.lines[: self.pinned], *self.lines[top + self.pinned : top + self.area.height]]

    def shift(self) -> int:
        return self.scroll_offset.x

    def extent(self) -> tuple[int, int]:
        return self.scroll_offset.y, self.virtual_size.height

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.repaint()

    def watch_scroll_x(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_x(old_value, new_value)
        self.repaint()

    def action_move(self, lines: int) -> None:
        self.scroll_to(y=clamp(self.scroll_offset.y + lines, 0, self.max_scroll_y), animate=False)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.area.height - self.pinned - 1))

    def action_sidestep(self, columns: int) -> None:
        self.scroll_to(x=self.scroll_offset.x + columns, animate=False)


class Table(Page):
    """Rows under a heading. The cursor stays with its row's key when the rows change."""

    def __init__(self, id: str | None = None, classes: str | None = None, pinned: int = 1) -> None:
        super().__init__(id=id, classes=classes, pinned=pinned)
        self.cursor = 0
        self.moved: Callable[[], None] = lambda: None
        self._keys: Sequence[Hashable] = ()
        self._heading: Line = BLANK
        self._empty: Line = BLANK
        self._row: Callable[[int], Line] = lambda index: BLANK
        self._rows: dict[int, Line] = {}

    def show_rows(self, heading: Line, keys: Sequence[Hashable], row: Callable[[int], Line], empty: str = "") -> None:
        """Replace the table's rows. `row` is called only for the rows in sight."""
        selected = self._keys[self.cursor] if self._keys else None
        self._heading, self._keys, self._row, self._rows = heading, keys, row, {}
        self._empty = [(empty, "muted")]
        self.virtual_size = Size(0, len(keys) + self.pinned)
        cursor = keys.index(selected) if selected in keys else clamp(self.cursor, 0, max(0, len(keys) - 1))
        if cursor != self.cursor:
            self.cursor = cursor
            self.call_after_refresh(self.action_move, 0)
        self.repaint()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return min(len(self._keys) + self.pinned, max(1, viewport.height - AROUND_DIALOG))

    def rewind(self) -> None:
        self.cursor, self._keys = 0, ()
        super().rewind()

    def reflow(self) -> None:
        self._rows = {}
        self.repaint()

    def visible_lines(self) -> list[Line]:
        top = self.scroll_offset.y
        shown = range(top, min(len(self._keys), top + self.area.height - self.pinned))
        self._rows = {index: self._rows.get(index) or clip(self._row(index), self.area.width) for index in shown}
        return [*[self._heading] * self.pinned, *(self._rows.values() or [self._empty])]

    def selected_row(self) -> int | None:
        row = self.cursor - self.scroll_offset.y
        return row + self.pinned if self._keys and row >= 0 else None

    def action_move(self, lines: int) -> None:
        self.cursor = clamp(self.cursor + lines, 0, max(0, len(self._keys) - 1))
        lowest = self.cursor - max(0, self.area.height - self.pinned - 1)
        self.scroll_to(y=clamp(self.scroll_offset.y, lowest, self.cursor), animate=False)
        self.repaint()
        self.moved()

    async def on_click(self, event: events.Click) -> None:
        place = event.get_content_offset(self)
        if place and 0 <= (row := place.y - self.pinned) < len(self._keys) - self.scroll_offset.y:
            self.action_move(row + self.scroll_offset.y - self.cursor)
            if event.chain == 2:
                await self.screen.run_action("key('open')")
