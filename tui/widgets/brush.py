"""Turns a widget's lines into what Textual puts on the terminal, with the widget's sides around each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip
from textual.widget import Widget

from ..render.line import Span, flat, width_of


class Row(NamedTuple):
    spans: tuple[Span, ...]
    selected: bool
    shift: int
    thumb: bool


class Brush:
    """Holds for one size and one set of styles. `empty` is a row of the widget without text."""

    def __init__(self, widget: Widget, empty: Strip, roles: Mapping[str, Style]) -> None:
        gutter, base = widget.gutter, widget.rich_style
        self._width, self._room = empty.cell_length, empty.cell_length - gutter.width
        self._filters, self._ground = widget.get_line_filters(), widget.background_colors[1]
        self._left, self._right = list(empty.crop(0, gutter.left)), list(empty.crop(self._width - gutter.right))
        bordered = widget.styles.border_right[0]
        self._thumb = [*self._right[:-1], Segment("┃", base + roles["muted"])] if bordered else self._right
        self._styles = [
            {role: base + style + over for role, style in roles.items()} for over in (roles[""], roles["cursor"])
        ]
        self._filled = {role for role, style in roles.items() if style.reverse}
        self._made: dict[Row, Strip] = {}

    def strips(self, rows: Sequence[Row]) -> list[Strip]:
        made, self._made = self._made, {}
        return [self._made.setdefault(row, made.get(row) or self._made.get(row) or self._strip(row)) for row in rows]

    def _strip(self, row: Row) -> Strip:
        styles, pieces = self._styles[row.selected], self._merged(row.spans)
        text = [Segment(piece, styles[role]) for piece, role in pieces]
        spare = self._room - width_of("".join([piece for piece, _ in pieces]))
        if row.shift or spare < 0:
            text = list(Strip(text).crop_extend(row.shift, row.shift + self._room, styles[""]))
        elif spare:
            text.append(Segment(" " * spare, styles[""]))
        segments = [*self._left, *text, *(self._thumb if row.thumb else self._right)]
        for line_filter in self._filters:
            segments = line_filter.apply(segments, self._ground)
        return Strip(segments, self._width)

    def _merged(self, spans: Sequence[Span]) -> list[Span]:
        """Spaces look the same in most roles, and each further piece costs time and bytes."""
        pieces: list[Span] = []
        last = None
        for given, role in spans:
            text = flat(given)
            if last is not None and (role == last or (text.isspace() and self._filled.isdisjoint((role, last)))):
                pieces[-1] = pieces[-1][0] + text, last
            elif text:
                pieces.append((text, last := role))
        return pieces
