"""Themes, the colour of each role, and plain ASCII for terminals without UTF-8."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import platformdirs
from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.filter import LineFilter
from textual.theme import Theme

DARK = Theme(
    name="rankdeck-dark",
    primary="#61afef",
    secondary="#56b6c2",
    accent="#c792ea",
    success="#7fcf8e",
    warning="#e5c07b",
    error="#f06c75",
    foreground="#d5dae3",
    background="#14171d",
    surface="#1c2028",
    panel="#262c37",
)
LIGHT = Theme(
    name="rankdeck-light",
    primary="#0b62c4",
    secondary="#0a7480",
    accent="#8339b8",
    success="#1a7f37",
    warning="#9a6700",
    error="#cf222e",
    foreground="#1f2328",
    background="#fcfcfb",
    surface="#f1f2f3",
    panel="#e3e6ea",
    dark=False,
)
_PREFERENCES_FORMAT = 1


def _preferences() -> Path:
    return platformdirs.user_config_path("rankdeck") / "screen.json"


def preferred_theme(colour_system: str | None) -> str:
    """TEXTUAL_THEME, else the one chosen last time, else the one that suits what the terminal says of itself."""
    if os.environ.get("NO_COLOR"):
        return "ansi-dark"
    if named := os.environ.get("TEXTUAL_THEME"):
        return named
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(_preferences().read_text())["theme"])
    light = os.environ.get("COLORFGBG", "").endswith((";7", ";15"))
    # Sixteen colours have no tint for the cursor.
    if colour_system not in ("256", "truecolor"):
        return "ansi-light" if light else "ansi-dark"
    return LIGHT.name if light else DARK.name


def remember_theme(name: str) -> None:
    with contextlib.suppress(OSError):
        _preferences().parent.mkdir(parents=True, exist_ok=True)
        _preferences().write_text(json.dumps({"format": _PREFERENCES_FORMAT, "theme": name}))


def role_styles(variables: Mapping[str, str]) -> dict[str, Style]:
    """A style for each role of `render.line`, and `cursor` for the selected row."""
    ground, ink = Color.parse(variables["background"]), Color.parse(variables["foreground"])

    def named(variable: str, bold: bool = False) -> Style:
        return Style(color=Color.parse(variables[variable]).rich_color, bold=bold or None)

    if ground.ansi is not None:
        muted = faint = Style(dim=True)
        cursor, trend = Style(reverse=True, dim=False), named("primary") + muted
    else:
        muted, faint = (Style(color=ground.blend(ink, part).rich_color) for part in (0.62, 0.3))
        tint, shade = (ground.blend(Color.parse(variables["primary"]), part) for part in (0.18, 0.55))
        cursor, trend = Style(bgcolor=tint.rich_color), Style(color=shade.rich_color)
    return {
        "": Style(),
        "muted": muted,
        "faint": faint,
        "border": faint,
        "strong": Style(bold=True),
        "heading": muted + Style(bold=True),
        "accent": named("primary"),
        "trend": trend,
        "key": named("primary", bold=True),
        "good": named("success"),
        "warning": named("warning"),
        "error": named("error"),
        "violet": named("accent"),
        "teal": named("secondary"),
        "moss": named("success-darken-2"),
        "match": named("warning") + Style(reverse=True),
        "selected": named("primary", bold=True) + Style(reverse=True),
        "cursor": cursor,
    }


def locale_is_utf8() -> bool:
    character_type = os.environ.get("LC_CTYPE")
    # Python itself sets this where it finds the C locale.
    if sys.flags.utf8_mode and character_type == "C.UTF-8":
        character_type = None
    name = os.environ.get("LC_ALL") or character_type or os.environ.get("LANG", "")
    return "utf8" in name.lower().replace("-", "")


_LOOKALIKES = {
    "+": "╭╮╰╯┌┐└┘├┤┬┴┼✓",
    "-": "─–—▔▄╸",
    "|": "│▏▎▍▕",
    "#": "┃█▌▋▊▉▇━",
    "_": "▁",
    ".": "▂▃·",
    "=": "▅▆",
    "*": "●◐•",
    "o": "○■",
    "x": "✗×",
    "~": "…",
    "v": "↓▼",
    "^": "↑▲",
    "<": "←",
    ">": "→›▸",
    "C": "°",
    "u": "µ",
}
_TO_ASCII = {glyph: plain for plain, glyphs in _LOOKALIKES.items() for glyph in glyphs}


@functools.lru_cache(maxsize=1024)
def _ascii(character: str) -> str:
    if "⠀" <= character <= "⣿":
        return "*"
    return character if character.isascii() else _TO_ASCII.get(character, "?" * cell_len(character))


class AsciiFilter(LineFilter):
    """Replaces every other character by ASCII of the same width, in borders and the user's output too."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            segment if segment.text.isascii() else segment._replace(text="".join(map(_ascii, segment.text)))
            for segment in segments
        ]
