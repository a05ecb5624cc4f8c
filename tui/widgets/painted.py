"""The base of every widget that draws its own lines, and repaints only those that changed."""

from typing import TYPE_CHECKING, cast

from rich.segment import Segment
from textual.content import Content
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from ..render.line import BLANK, Line, Span, flat

if TYPE_CHECKING:
    from ..app import RankdeckApp

_TITLE_STYLES = {"good": "$success", "warning": "$warning", "error": "$error", "muted": "not bold"}
_Row = tuple[tuple[Span, ...], bool, int]


class Painted(Widget):
    """Subclasses give `visible_lines`, and call `repaint` when those may have changed."""

    ALLOW_SELECT = False

    def __init__(self, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes)
        self._drawn: list[_Row] = []
        self._strips: dict[_Row, Strip] = {}
        self._titles: tuple[Line, Line] = (BLANK, BLANK)

    @property
    def room(self) -> int:
        """The width for text."""
        return self.scrollable_content_region.width

    def visible_lines(self) -> list[Line]:
        raise NotImplementedError

    def selected_row(self) -> int | None:
        return None

    def shift(self) -> int:
        """Columns scrolled out of sight to the left."""
        return 0

    def repaint(self) -> None:
        if not self.size:
            return
        lines = self.visible_lines()
        selected, shift, before = self.selected_row(), self.shift(), self._drawn
        self._drawn = [(tuple(line), y == selected, shift) for y, line in enumerate(lines)]
        self._strips = {row: self._strips[row] for row in self._drawn if row in self._strips}
        rows = range(max(len(before), len(self._drawn)))
        if changed := [y for y in rows if before[y : y + 1] != self._drawn[y : y + 1]]:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def entitle(self, title: Line, subtitle: Line = BLANK) -> None:
        if (title, subtitle) != self._titles:
            self._titles = title, subtitle
            self.border_title, self.border_subtitle = _content(title), _content(subtitle)

    def on_resize(self) -> None:
        self._strips.clear()
        self.reflow()

    def reflow(self) -> None:
        """The width has changed."""
        self.repaint()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strips.clear()

    def render_line(self, y: int) -> Strip:
        if y >= len(self._drawn):
            return Strip.blank(self.size.width, self.rich_style)
        row = self._drawn[y]
        if row not in self._strips:
            spans, selected, shift = row
            styles = cast("RankdeckApp", self.app).roles
            base, over = self.rich_style, styles["cursor" if selected else ""]
            strip = Strip([Segment(flat(text), base + styles[role] + over) for text, role in spans if text])
            self._strips[row] = strip.simplify().crop_extend(shift, shift + self.size.width, base + over)
        return self._strips[row]


def _content(line: Line) -> Content:
    return Content.assemble(*((flat(text), _TITLE_STYLES.get(role, "")) for text, role in line))
