"""A log's lines, each after its node and rank."""

import re
from dataclasses import dataclass

from rich.cells import chop_cells

from ...runner.explain import is_error_line
from ...runner.runs.log_selection import Choice
from ...runner.runs.log_store import StoredLine
from .line import Line, Role, Span, cell, flat

MAX_NAME = 14


@dataclass(frozen=True)
class Margin:
    """The widths of the node's name and of the rank."""

    node: int = 4
    rank: int = 1

    @property
    def width(self) -> int:
        return self.node + self.rank + 3

    def of(self, entry: StoredLine) -> Line:
        if entry.copies > 1:
            return [cell(f"×{entry.copies}", self.width - 2, "accent", right=True), ("  ", "")]
        rank = "·" if entry.rank is None else str(entry.rank)
        return [cell(entry.node, self.node, "accent"), (f" {rank:>{self.rank}}  ", "muted")]


def entry_rows(
    entry: StoredLine, margin: Margin, width: int, *, wrap: bool, shift: int = 0, search: re.Pattern[str] | None = None
) -> list[Line]:
    room = max(8, width - margin.width)
    # More than a large screen holds would only cost time.
    text = flat(entry.text[:8000] if wrap else entry.text[: shift + 2 * room])
    role: Role = "error" if is_error_line(entry.text[:400]) else "muted" if entry.rank is None else ""
    pieces = (chop_cells(text, room) or [""]) if wrap else [text[shift:]]
    return [
        [*([cell("", margin.width)] if number else margin.of(entry)), *_marked(piece, role, search)]
        for number, piece in enumerate(pieces)
    ]


def _marked(text: str, role: Role, search: re.Pattern[str] | None) -> list[Span]:
    spans: list[Span] = []
    end = 0
    for match in search.finditer(text) if search else ():
        spans += [(text[end : match.start()], role), (match[0], "match")]
        end = match.end()
    return [*spans, (text[end:], role)]


def describe(choice: Choice) -> str:
    sources = ", ".join([*sorted(choice.nodes), *(f"rank {rank}" for rank in sorted(choice.ranks))])
    attempt = f" · attempt {choice.attempt}" if choice.attempt else ""
    return f"{sources or 'all ranks'}{attempt}{' · folded' * choice.fold}"
