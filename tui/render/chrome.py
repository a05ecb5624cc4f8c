"""The key hints, the list of keys and the line that shows work in progress."""

import math
from collections.abc import Sequence

from ...runner.reporting import Progress
from ..keys import ACTIONS, KeyMap
from .line import Line, cell, clip, length, paragraph, section
from .look import locale_is_utf8
from .units import meter

Piece = tuple[Line, str | None]
_COLUMN = 23
_PULSE = ("●··", "·●·", "··●", "·●·")


def _hint(name: str, label: str, keys: KeyMap) -> Piece:
    key = "⏎" if keys.key(name) == "enter" and locale_is_utf8() else keys.shown(name)
    return [(key, "key"), (f" {label}  ", "muted")], f"key('{name}')"


def hints(wanted: Sequence[tuple[str, str]], keys: KeyMap, width: int) -> list[Piece]:
    """The key hints at the foot: as many of `wanted` as fit before help and quit."""
    last = [_hint(name, ACTIONS[name].label, keys) for name in ("help", "quit")]
    pieces = [_hint(name, label, keys) for name, label in wanted]
    while pieces and sum(length(line) for line, _ in (*pieces, *last)) > width + 3:
        pieces.pop()
    return [*pieces, *last]


def progress(title: str, latest: Progress | None, keys: KeyMap, now: float, width: int) -> list[Piece]:
    cancel = _hint("cancel", "Cancel", keys)
    fraction = latest.fraction if latest else None
    line: Line = [(_PULSE[int(now * 4) % 4], "accent"), (f" {title}  ", "strong")]
    if fraction is not None:
        line = [*line, *meter(fraction, 10, "accent"), (f"{fraction:5.0%}  ", "")]
    if latest and latest.text != title:
        line = [*line, (latest.text, "")]
    room = width - length(cancel[0]) + 2
    line = clip(line, room - 2)
    return [([*line, cell("", room - length(line))], None), cancel]


def _described(names: Sequence[str], keys: KeyMap, width: int) -> list[Line]:
    labels = {name: cell(f"{keys.shown(name):>8}", 10, "key") for name in names}
    return [row for name, label in labels.items() for row in paragraph(ACTIONS[name].help, width, label=label)]


def _in_columns(names: Sequence[str], keys: KeyMap, width: int) -> list[Line]:
    height = math.ceil(len(names) / max(1, width // _COLUMN))
    cells = [
        (cell(keys.shown(name), 8, "key", right=True), cell(f"  {ACTIONS[name].label}", _COLUMN - 8)) for name in names
    ]
    return [[span for pair in cells[row::height] for span in pair] for row in range(height)]


def key_list(view: str, own: Sequence[str], shared: Sequence[str], keys: KeyMap, width: int, height: int) -> list[Line]:
    """The help dialog's list of keys. The shared keys lose their descriptions where that saves scrolling."""
    lines = section(view, _described(own, keys, width)) if own else []
    roomy = len(lines) + len(shared) + 4 <= height
    lines += section("Everywhere", (_described if roomy else _in_columns)(shared, keys, width))
    moving = "Arrows, PgUp, PgDn, Home, End and the mouse move too. A [keys] table in cluster.toml changes keys."
    return [*lines, *paragraph(moving, width, "muted")]
