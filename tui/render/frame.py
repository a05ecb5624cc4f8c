"""The top and bottom edges of a panel."""

from .line import Line, Role, clip, length

_IN_TITLE: dict[Role, Role] = {"": "strong", "muted": ""}


def top_edge(title: Line, width: int) -> Line:
    label = _label([(text, _IN_TITLE.get(role, role)) for text, role in title], width)
    return [("╭─", "border"), *label, ("─" * (width - 3 - length(label)) + "╮", "border")]


def bottom_edge(subtitle: Line, width: int) -> Line:
    label = _label([(text, role or "muted") for text, role in subtitle], width)
    return [("╰" + "─" * (width - 3 - length(label)), "border"), *label, ("─╯", "border")]


def _label(line: Line, width: int) -> Line:
    return [(" ", ""), *clip(line, width - 6), (" ", "")] if length(line) and width > 6 else []
