"""What shows around a dialog: the view's text, faint. Textual would tint each of its colours, which is slow."""

import functools
from typing import TYPE_CHECKING

from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip

from ..render.line import width_of
from .painted import Painted

if TYPE_CHECKING:
    from ..app import RankdeckApp


def backdrop(app: "RankdeckApp") -> list[Strip]:
    width, height = app.size
    view, rows = app.view, [""] * height
    if not view:
        return [Strip.blank(width)] * height
    for widget in sorted(view.query(Painted), key=lambda widget: widget.region.x):
        if region := widget.region:
            for y, strip in zip(range(region.y, height), widget.render_lines(region.reset_offset), strict=False):
                rows[y] += strip.text
    style = view.rich_style + app.roles["faint"]
    return [_strip(row, width, style) for row in rows]


@functools.lru_cache(maxsize=256)
def _strip(text: str, width: int, style: Style) -> Strip:
    return Strip([Segment(text, style)], width_of(text)).adjust_cell_length(width, style)
