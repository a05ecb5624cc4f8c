"""The key hints, the list of keys and the line that shows work in progress."""

from collections.abc import Mapping, Sequence

from ..keys import ACTIONS, KeyMap
from ..look import locale_is_utf8
from ..work import Work
from .line import Line, cell, clip, length, paragraph, section
from .units import meter

Piece = tuple[Line, str | None]
_PULSE = ("●··", "·●·", "··●", "·●·")


def _hint(name: str, label: str, keys: KeyMap) -> Piece:
    key = "⏎" if keys.key(name) == "enter" and locale_is_utf8() else keys.shown(name)
    return [(key, "key"), (f" {label}  ", "muted")], f"key('{name}')"


def hints(wanted: Sequence[tuple[str, str]], keys: KeyMap, width: int) -> list[Piece]:
    """As many of `wanted` as fit before help and quit."""
    last = [_hint(name, ACTIONS[name].label, keys) for name in ("help", "quit")]
    pieces = [_hint(name, label, keys) for name, label in wanted]
    while pieces and sum(length(line) for line, _ in (*pieces, *last)) > width + 3:
        pieces.pop()
    return [*pieces, *last]


def progress(work: Work, keys: KeyMap, now: float, width: int) -> list[Piece]:
    cancel = _hint("cancel", "Cancel", keys)
    fraction = work.progress.fraction if work.progress else None
    line: Line = [(_PULSE[int(now * 4) % 4], "accent"), (f" {work.title}  ", "strong")]
    if fraction is not None:
        line = [*line, *meter(fraction, 10, "accent"), (f"{fraction:5.0%}  ", "")]
    if work.progress and work.progress.text != work.title:
        line = [*line, (work.progress.text, "")]
    room = width - length(cancel[0]) + 2
    line = clip(line, room - 2)
    return [([*line, cell("", room - length(line))], None), cancel]


def key_list(groups: Mapping[str, Sequence[str]], keys: KeyMap, width: int) -> list[Line]:
    lines: list[Line] = []
    for title, names in groups.items():
        rows = [
            row
            for name in names
            for row in paragraph(ACTIONS[name].help, width, label=cell(f" {keys.shown(name)}", 12, "key"))
        ]
        lines += section(title, rows) if rows else []
    moving = (
        "Arrows, PgUp, PgDn, Home, End and the mouse move too. A [keys] table in cluster.toml changes keys."
    )
    return [*lines, *paragraph(moving, width, "muted")]
