"""Turns a widget's lines into what Textual puts on the terminal, with the widget's frame around them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip
from textual.widget import Widget

from ..render.frame import bottom_edge, top_edge
from ..render.line import Line, Span, flat, width_of


class Row(NamedTuple):
    spans: tuple[Span, ...]
    selected: bool
    shift: int
    thumb: bool


class Brush:
    """Draws rows for one size and one set of styles. `empty` is a row of the widget without text."""

    def __init__(self, widget: Widget, empty: Strip, roles: Mapping[str, Style]) -> None:
        gutter, base = widget.gutter, widget.rich_style
        self._width, self._room = empty.cell_length, empty.cell_length - gutter.width
        self._filters, self._ground = widget.get_line_filters(), widget.background_colors[1]
        self._left, self._right = list(empty.crop(0, gutter.left)), list(empty.crop(self._width - gutter.right))
        self._bordered = bordered = bool(widget.styles.border_right[0])
        self._padding = [empty] * (gutter.top - bordered), [empty] * (gutter.bottom - bordered)
        self._thumb = [*self._right[:-1], Segment("┃", base + roles["muted"])] if bordered else self._right
        self._styles = [
            {role: base + style + over for role, style in roles.items()} for over in (roles[""], roles["cursor"])
        ]
        self._edge_styles = self._styles[0] | {"border": self._left[0].style or base} if bordered else {}
        self._filled = {role for role, style in roles.items() if style.reverse}
        self._made: dict[Row, Strip] = {}

    def strips(self, rows: Sequence[Row], title: Line, subtitle: Line) -> list[Strip]:
        made, self._made = self._made, {}
        inside = [self._made.setdefault(row, made.get(row) or self._made.get(row) or self._strip(row)) for row in rows]
        inside = [*self._padding[0], *inside, *self._padding[1]]
        if not self._bordered:
            return inside
        return [self._edge(top_edge(title, self._width)), *inside, self._edge(bottom_edge(subtitle, self._width))]

    def _edge(self, line: Line) -> Strip:
        return self._filtered([Segment(flat(text), self._edge_styles[role]) for text, role in line])

    def _strip(self, row: Row) -> Strip:
        styles, pieces = self._styles[row.selected], self._merged(row.spans)
        text = [Segment(piece, styles[role]) for piece, role in pieces]
        spare = self._room - width_of("".join([piece for piece, _ in pieces]))
        if row.shift or spare < 0:
            text = list(Strip(text).crop_extend(row.shift, row.shift + self._room, styles[""]))
        elif spare:
            text.append(Segment(" " * spare, styles[""]))
        return self._filtered([*self._left, *text, *(self._thumb if row.thumb else self._right)])

    def _filtered(self, segments: list[Segment]) -> Strip:
        for line_filter in self._filters:
            segments = line_filter.apply(segments, self._ground)
        return Strip(segments, self._width)

    def _merged(self, spans: Sequence[Span]) -> list[Span]:
        """Join neighbouring spans that look the same, as each further piece costs time and bytes."""
        pieces: list[Span] = []
        last = None
        for given, role in spans:
            text = flat(given)
            if last is not None and (role == last or (text.isspace() and self._filled.isdisjoint((role, last)))):
                pieces[-1] = pieces[-1][0] + text, last
            elif text:
                pieces.append((text, last := role))
        return pieces
