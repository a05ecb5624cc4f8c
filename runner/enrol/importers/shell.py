"""Splits pasted shell text into commands and words. Nothing is run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...errors import UsageError

UNKNOWN = "\0"
"""Stands on both sides of what only a running shell could fill in."""

Variables = Mapping[str, Sequence[str]]
"""An array has several values, and any other variable one."""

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
_EXPANSION = r"\$\{[^}\n]*\}|\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$(?:[A-Za-z_]\w*|[0-9@*?$!#])"
_PLACEHOLDER = r"<[A-Za-z][\w -]*>"
_TOKEN = re.compile(
    rf"""(?P<continuation>{_CONTINUATION})
    | (?P<space>[ \t]+)
    | (?P<expansion>{_EXPANSION}|{_PLACEHOLDER})
    | (?P<redirection>[0-9]?(?:>&|<&)[0-9-]|(?:&>>?|[0-9]?>>?|<<?<?-?)[ \t]*(?:"[^"\n]*"|{_EXPANSION}|[^\s;&|])+)
    | (?P<end>\n|&&|\|\||[;&|()])
    | '(?P<single>[^']*)'
    | "(?P<double>(?:[^"\\]|\\[\s\S])*)"
    | \\(?P<escaped>.)
    | (?P<plain>[\w./=:,@+-]+|[^'"\\]|\\\Z)""",
    re.VERBOSE,
)
_IN_QUOTES = re.compile(rf'\\(["\\$`])|({_EXPANSION})|{_CONTINUATION}|([^\\$`]+|[\s\S])')
_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*|[0-9])(?:\[[@*]\])?(?::?[-=](.*))?\}?")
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
    """`login` and `folder` come from the prompt. In `NAME=(a b)`, the words after the first are an `array`."""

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
    while position < len(text):
        if not command.words and not word and text[position - 1] == "\n":
            if prompt := _PROMPT.match(text, position):
                command.login, command.folder = prompt["login"] or prompt["bracketed"], prompt["folder"]
                position = prompt.end()
            elif heading := _NOT_SHELL.match(text, position):
                position = heading.end()
        if not word and text[position] == "#":
            position = text.index("\n", position)
        if not (token := _TOKEN.match(text, position)):
            raise UsageError(f"{source}, line {line}: a quote is not closed.", "Close it, or start that line with #.")
        position, line, kind = token.end(), line + token[0].count("\n"), token.lastgroup
        if kind not in ("space", "redirection", "end"):
            word += _parts(token)
            continue
        command.array |= token[0] == "(" and not command.words and spelling(word).endswith("=")
        command.redirected |= kind == "redirection"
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


def _parts(token: re.Match[str]) -> list[Part]:
    kind = token.lastgroup
    assert kind
    if kind == "double":
        found = _IN_QUOTES.findall(token[kind])
        return [Part(a + b + c, bool(b), True) for a, b, c in found] or [Part("", is_quoted=True)]
    return [] if kind == "continuation" else [Part(token[kind], kind == "expansion", kind in ("single", "escaped"))]


def _values(reference: str, variables: Variables) -> Sequence[str]:
    if named := _REFERENCE.fullmatch(reference):
        if named[1] in variables and any(variables[named[1]]):
            return variables[named[1]]
        if (default := named[2]) is not None:
            default = default.removesuffix("}").strip("\"'")
            return [re.sub(r"\$\{?\w+|\$\(.*|`.*", lambda inner: _unknown(inner[0]), default)]
        if named[1] in variables:
            return variables[named[1]]
    return [_unknown(reference)]


def _unknown(reference: str) -> str:
    """Cut at its first space, so that it stays one word."""
    head, *rest = reference.split()
    return f"{UNKNOWN}{head}{'...' * bool(rest)}{UNKNOWN}"


def expand(word: Word, variables: Variables, split: bool = True) -> list[str]:
    """The words that `word` becomes. The value of an assignment is not `split`."""
    words: list[str | None] = [None]
    for part in word:
        pieces = _values(part.text, variables) if part.is_expansion else [part.text]
        if part.is_expansion and split and not part.is_quoted:
            pieces = re.split(r"\s+", " ".join(pieces))
        for index, piece in enumerate(pieces if split else [" ".join(pieces)]):
            words += [None] * bool(index)
            if piece or part.is_quoted:
                words[-1] = (words[-1] or "") + piece
    return [text for text in words if text is not None]


def shown(text: str) -> str:
    return text.replace(UNKNOWN, "")
