"""The base of every widget that draws its own lines, and repaints only those that changed."""

from collections.abc import Mapping
from typing import Protocol, cast

from rich.style import Style
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from ..render.line import BLANK, Line
from .brush import Brush, Row


class Themed(Protocol):
    """All that a widget knows of the application."""

    @property
    def roles(self) -> Mapping[str, Style]:
        """The style of each role of `render.line`, in the present theme."""


class Painted(Widget):
    """A widget that draws lines of text.

    Subclasses give `visible_lines`, and call `repaint` when those may have changed.

    `area` is the room for text. Textual's own way to draw lines and borders is much slower.
    """

    ALLOW_SELECT = False

    def __init__(self, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes)
        self.area = Size(0, 0)
        self._drawn: list[Row] = []
        self._brush: Brush | None = None
        self._titles: tuple[Line, Line] = (BLANK, BLANK)

    def visible_lines(self) -> list[Line]:
        return []

    def selected_row(self) -> int | None:
        return None

    def shift(self) -> int:
        """Columns scrolled out of sight to the left."""
        return 0

    def extent(self) -> tuple[int, int]:
        """The number of the first line in sight, and the count of all."""
        return 0, 0

    def repaint(self) -> None:
        if not self.area:
            return
        lines, before = self.visible_lines(), self._drawn
        selected, shift, thumb = self.selected_row(), self.shift(), self._thumb()
        lines += [BLANK] * (self.area.height - len(lines))
        self._drawn = [Row(tuple(line), y == selected, shift, y in thumb) for y, line in enumerate(lines)]
        # A new size has every line drawn anyway.
        if before and (changed := [y for y, row in enumerate(self._drawn) if [row] != before[y : y + 1]]):
            width = self.area.width + self.gutter.right
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def _thumb(self) -> range:
        """The rows at which the border shows how far the text has scrolled."""
        (first, count), height = self.extent(), self.area.height
        if count <= height:
            return range(0)
        size = max(1, height * height // count)
        start = min(height - size, round((height - size) * first / (count - height)))
        return range(start, start + size)

    def set_title(self, title: Line, subtitle: Line = BLANK) -> None:
        if (title, subtitle) != self._titles:
            self._titles, gutter = (title, subtitle), self.gutter
            edges = (-gutter.top, self.area.height + gutter.bottom - 1)
            self.refresh(*(Region(-gutter.left, y, self.outer_size.width, 1) for y in edges))

    def on_resize(self) -> None:
        self._fit()

    def _fit(self) -> None:
        if (area := self.scrollable_content_region.size) and area != self.area:
            self.area, self._drawn, self._brush = area, [], None
            self.reflow()

    def reflow(self) -> None:
        """Lay the text out again. Called when `area` has changed."""
        self.repaint()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._brush = None

    def render_line(self, y: int) -> Strip:
        return Strip.blank(self.area.width, self.rich_style)

    def render_lines(self, crop: Region) -> list[Strip]:
        # The first paint comes before the Resize event, and would otherwise be an empty one.
        self._fit()
        (width, height), gutter = self.region.size, self.gutter
        if width <= gutter.width or not 0 < height - gutter.height <= len(self._drawn):
            return super().render_lines(crop)
        if not self._brush:
            (empty,) = super().render_lines(Region(0, gutter.top, width, 1))
            self._brush = Brush(self, empty, cast(Themed, self.app).roles)
        strips = self._brush.strips(self._drawn[: height - gutter.height], *self._titles)[crop.y : crop.bottom]
        return strips if crop.width == width else [strip.crop(crop.x, crop.right) for strip in strips]
