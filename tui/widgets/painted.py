"""The base of every widget that shows lines of text with roles, as `render/` makes them."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, cast

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from ..render.line import BLANK, Line, Role, Span, flat

_IN_TITLE: dict[Role, Role] = {"": "strong", "muted": ""}


class _Row(NamedTuple):
    spans: tuple[Span, ...]
    selected: bool
    shift: int
    thumb: bool


class Themed(Protocol):
    """All that a widget knows of the application."""

    @property
    def roles(self) -> Mapping[str, Style]:
        """The style of each role of `render.line`, in the present theme."""


class Painted(Widget):
    """A widget that draws lines of text.

    Subclasses give `visible_lines`, and call `repaint` when those may have changed. `area` is the room for text.
    """

    ALLOW_SELECT = False

    def __init__(self, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes)
        self.area = Size(0, 0)
        self._base = Style()
        self._drawn: list[_Row] = []
        self._titles: tuple[Line, Line] = (BLANK, BLANK)

    @property
    def _roles(self) -> Mapping[str, Style]:
        return cast(Themed, self.app).roles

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
        self._drawn = [_Row(tuple(line), y == selected, shift, y in thumb) for y, line in enumerate(lines)]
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
            self._titles = title, subtitle
            self._style_titles()

    def _style_titles(self) -> None:
        (title, subtitle), roles = self._titles, self._roles
        self.border_title = Text.assemble(*((flat(text), roles[_IN_TITLE.get(role, role)]) for text, role in title))
        self.border_subtitle = Text.assemble(*((flat(text), roles[role or "muted"]) for text, role in subtitle))

    def on_resize(self) -> None:
        self._fit()

    def _fit(self) -> None:
        if (area := self.scrollable_content_region.size) and area != self.area:
            self.area, self._drawn = area, []
            self.reflow()

    def reflow(self) -> None:
        """Lay the text out again. Called when `area` has changed."""
        self.repaint()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        if any(self._titles):
            self._style_titles()

    def render_line(self, y: int) -> Strip:
        row = self._drawn[y] if y < len(self._drawn) else _Row((), False, 0, False)
        base, roles = self._base, self._roles
        cursor = roles["cursor" if row.selected else ""]
        strip = Strip(Segment(flat(text), base + roles[role] + cursor) for text, role in row.spans)
        return strip.crop_extend(row.shift, row.shift + self.area.width, base + cursor).simplify()

    def render_lines(self, crop: Region) -> list[Strip]:
        # The first paint comes before the Resize event, and would otherwise be an empty one.
        self._fit()
        # Textual works this out anew each time that it is asked.
        self._base = self.rich_style
        strips = super().render_lines(crop)
        if self.styles.border_right[0] and crop.right == self.outer_size.width:
            thumb = Strip([Segment("┃", self._base + self._roles["muted"])])
            for line_filter in self.get_line_filters():
                thumb = thumb.apply_filter(line_filter, self.background_colors[1])
            for y, row in enumerate(self._drawn, self.gutter.top - crop.y):
                if row.thumb and 0 <= y < len(strips):
                    strips[y] = strips[y].crop(0, crop.width - 1) + thumb
        return strips
