"""Splits pasted shell text into commands and words. Nothing is run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...errors import UsageError

UNKNOWN = "\0"
"""Stands on both sides of what only a running shell could fill in."""

_PROMPT = re.compile(
    r"""[ \t]*(?:\([\w./ -]+\)[ ]?)*
    (?: (?P<login>[\w.-]+@[\w.-]+):(?P<folder>[~/][^$#\n]*)[$#]
      | \[(?P<bracketed>[\w.-]+@[\w.-]+)[ ][^\]\n]*\][$#]
      | [\w.-]+@[\w.-]+[ ]\S+[ ]%
      | [$%❯➜]
    )(?:[ \t]+|$)""",
    re.VERBOSE | re.MULTILINE,
)
_NOT_SHELL = re.compile(r"[ \t]*(```.*|[^\n=$]*:[ \t]*)$", re.MULTILINE)
_CONTINUATION = r"\\[ \t]*(?:[ \t]\#.*)?\n(?:[ \t]*\#.*\n)*(?:>[ ])?"
_EXPANSION = r"`[^`]*`|\$(?:[A-Za-z_]\w*|[0-9@*?$!#])"
_PLACEHOLDER = r"<[A-Za-z][\w -]*>"
_TOKEN = re.compile(
    rf"""(?P<continuation>{_CONTINUATION})
    | (?P<space>[ \t]+)
    | (?P<expansion>{_EXPANSION}|{_PLACEHOLDER})
    | (?P<redirection>[0-9]?(?:>&|<&)[0-9-])
    | (?P<redirection_to>(?:&>>?|[0-9]?>>?|<<?<?-?)[ \t]*)
    | (?P<end>\n|&&|\|\||[;&|()])
    | '(?P<single>[^']*)'
    | \\(?P<escaped>.)
    | (?P<plain>[\w./=:,@+-]+|[^'"\\]|\\\Z)""",
    re.VERBOSE,
)
_IN_QUOTES = re.compile(rf'\\(["\\$`])|({_EXPANSION})|{_CONTINUATION}|([^\\$`]+|[\s\S])')
_NESTING = re.compile(r"""\\[\s\S]|\$[({]|[(){}"']""")
_CLOSE_IT = "Close it, or start that line with #."
_OPENINGS = ('"', "$(", "${")
# What web pages and word processors make of a command.
_TYPOGRAPHY = str.maketrans({"“": '"', "”": '"', "‘": "'", "’": "'", "\u00a0": " ", "\u200b": None, "\0": None})


@dataclass(frozen=True)
class Part:
    text: str
    is_expansion: bool = False
    is_quoted: bool = False


Word = list[Part]


@dataclass
class ShellCommand:
    """One command. `login` and `folder` come from its prompt. In `NAME=(a b)`, all words but the first are `array`."""

    line: int
    words: list[Word] = field(default_factory=list)
    login: str | None = None
    folder: str | None = None
    redirected: bool = False
    array: bool = False


def spelling(word: Word) -> str:
    return "".join(part.text for part in word)


def commands(text: str, source: str) -> Iterator[ShellCommand]:
    text = re.sub(r"(?<=\s)[–—]-?(?=\w)", "--", text.translate(_TYPOGRAPHY)) + "\n"
    position, line, command = 0, 1, ShellCommand(1)
    word: Word = []
    is_target = False
    while position < len(text):
        if not command.words and not word and text[position - 1] == "\n":
            if prompt := _PROMPT.match(text, position):
                command.login, command.folder = prompt["login"] or prompt["bracketed"], prompt["folder"]
                position = prompt.end()
            elif heading := _NOT_SHELL.match(text, position):
                position = heading.end()
        if not word and text[position] == "#":
            position = text.index("\n", position)
        if text.startswith(_OPENINGS, position):
            end = _end_of_nested(text, position)
            if end is None:
                what = "a quote" if text[position] == '"' else text[position : position + 2]
                raise UsageError(f"{source}, line {line}: {what} is not closed.", _CLOSE_IT)
            piece = text[position:end]
            word += quoted(piece[1:-1]) if piece[0] == '"' else [Part(piece, is_expansion=True)]
            position, line = end, line + piece.count("\n")
            continue
        if not (token := _TOKEN.match(text, position)):
            raise UsageError(f"{source}, line {line}: a quote is not closed.", _CLOSE_IT)
        position, line, kind = token.end(), line + token[0].count("\n"), token.lastgroup or ""
        if kind not in ("space", "redirection", "redirection_to", "end"):
            if kind != "continuation":
                word.append(Part(token[kind], kind == "expansion", kind in ("single", "escaped")))
            continue
        if is_target:
            word = []
        is_target = kind == "redirection_to"
        command.array |= token[0] == "(" and not command.words and spelling(word).endswith("=")
        command.redirected |= kind.startswith("redirection")
        if word:
            command.words.append(word)
            word = []
        if kind == "end" and (token[0] == ")" or not command.array):
            if command.words:
                yield command
            command = ShellCommand(line)
    if word or command.words:
        command.words += filter(None, [word])
        yield command


def _end_of_nested(text: str, start: int) -> int | None:
    """The index after the `"`, `)` or `}` that closes what opens at `start`."""
    awaited: list[str] = []
    while mark := _NESTING.search(text, start):
        sign, start = mark[0], mark.end()
        inside = awaited[-1] if awaited else ""
        if sign == inside:
            awaited.pop()
        elif sign in _OPENINGS or (sign == "(" and inside == ")"):
            awaited.append({'"': '"', "${": "}"}.get(sign, ")"))
        elif sign == "'" and inside == ")" and not (start := text.find("'", start) + 1):
            return None
        if not awaited:
            return start
    return None


def quoted(text: str) -> Word:
    """The parts of what stands between double quotes."""
    parts, position = [], 0
    while position < len(text):
        if text.startswith(("$(", "${"), position):
            end = _end_of_nested(text, position) or len(text)
            parts.append(Part(text[position:end], is_expansion=True, is_quoted=True))
        else:
            found = _IN_QUOTES.match(text, position)
            assert found
            end = found.end()
            parts.append(Part("".join(found.groups("")), is_expansion=bool(found[2]), is_quoted=True))
        position = end
    return parts or [Part("", is_quoted=True)]


def shown(text: str) -> str:
    return text.replace(UNKNOWN, "")
