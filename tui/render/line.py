"""A line of the screen: pieces of plain text, each with a role that the theme colours. No text is markup."""

import itertools
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal

from rich.cells import cell_len, chop_cells, set_cell_size

from ...runner.text import printable

Role = Literal[
    "", "muted", "faint", "strong", "heading", "accent", "trend", "key", "good", "warning", "error", "match",
    "selected", "violet", "teal", "moss", "border",
]  # fmt: skip
Span = tuple[str, Role]
Line = Sequence[Span]

UNKNOWN = "–"
BLANK: Line = ()
_MAYBE_WIDE = re.compile("[^ -~°·µ×–…↑↓✓✗─-◐⠀-⣿]")


def width_of(text: str) -> int:
    """The width of `text` in terminal cells. Rich's own count is slow for a long text with even one arrow."""
    return cell_len(text) if _MAYBE_WIDE.search(text) else len(text)


def flat(text: str) -> str:
    """`text` as one safe line."""
    return text if text.isprintable() else printable(text).replace("\n", " ").expandtabs(4)


def length(line: Line) -> int:
    return width_of("".join([flat(text) for text, _ in line]))


def cell(text: str, width: int, role: Role = "", right: bool = False) -> Span:
    text = flat(text)
    spare = width - width_of(text)
    if spare < 0:
        return set_cell_size(text, max(0, width - 1)) + ("…" if width > 0 else ""), role
    return " " * spare + text if right else text + " " * spare, "muted" if text == UNKNOWN else role


def clip(line: Line, width: int) -> Line:
    """`line`, ending in an ellipsis if it is too long."""
    kept: list[Span] = []
    if length(line) <= width:
        return line
    for text, role in line:
        room = width - length(kept)
        if length([(text, role)]) >= room:
            return [*kept, cell(text + "  ", room, role)]
        kept.append((text, role))
    return kept


def joined(parts: Iterable[Line], separator: str = " · ") -> Line:
    spans = [span for part in parts if part for span in ((separator, "muted"), *part)]
    return spans[1:]


def paragraph(text: str, width: int, role: Role = "", label: Span = ("", "")) -> list[Line]:
    """`text` wrapped beside `label`. Its own line breaks and indents stay."""
    indent = length([label])
    room = max(10, width - indent)
    rows = [
        piece
        for given in printable(text).expandtabs(4).strip("\n").split("\n")
        for row in textwrap.wrap(given, room, break_on_hyphens=False) or [""]
        for piece in chop_cells(row, room) or [""]
    ]
    return [[(" " * indent, "") if number else label, (row, role)] for number, row in enumerate(rows)]


def fields(pairs: Iterable[tuple[str, str | Span | None]], width: int) -> list[Line]:
    """Names down the left, values beside them."""
    pairs = list(pairs)
    indent = 2 + max((width_of(flat(name)) for name, _ in pairs), default=0)
    lines = []
    for name, value in pairs:
        text, role = value if isinstance(value, tuple) else (value or UNKNOWN, "" if value else "muted")
        lines += paragraph(text, width, role, cell(name, indent, "muted"))
    return lines


def table(heading: Sequence[str], rows: Iterable[Sequence[str | Span]], right: Iterable[int] = ()) -> list[Line]:
    """The heading's line, then one for each row. The columns in `right` hold numbers."""
    grid: list[list[Span]] = [[(title, "heading") for title in heading]]
    grid += [[(item, "") if isinstance(item, str) else item for item in row] for row in rows]
    widths = [max(length([row[column]]) for row in grid) for column in range(len(heading))]
    numbers = set(right)

    def fitted(column: int, span: Span) -> Line:
        ragged = column == len(widths) - 1 and column not in numbers
        return [cell(span[0], length([span]) if ragged else widths[column], span[1], column in numbers)]

    return [joined(itertools.starmap(fitted, enumerate(row)), "  ") for row in grid]


def section(title: str, lines: Sequence[Line]) -> list[Line]:
    return [[(title, "accent")], *lines, BLANK]
