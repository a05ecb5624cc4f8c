"""What shows around a dialog: the view's text, faint. Textual would tint each of its colours, which is slow."""

import functools
from typing import Any, cast

from rich.segment import Segment
from rich.style import Style
from textual.app import App
from textual.strip import Strip

from ..render.line import width_of
from .painted import Painted, Themed


def backdrop(app: App[Any]) -> list[Strip]:
    width, height = app.size
    view = next((screen for screen in reversed(app.screen_stack) if not screen.is_modal), None)
    rows = [""] * height
    if not view:
        return [Strip.blank(width)] * height
    for widget in sorted(view.query(Painted), key=lambda widget: widget.region.x):
        if region := widget.region:
            for y, strip in zip(range(region.y, height), widget.render_lines(region.reset_offset), strict=False):
                rows[y] += strip.text
    style = view.rich_style + cast(Themed, app).roles["faint"]
    return [_strip(row, width, style) for row in rows]


@functools.lru_cache(maxsize=256)
def _strip(text: str, width: int, style: Style) -> Strip:
    return Strip([Segment(text, style)], width_of(text)).adjust_cell_length(width, style)
