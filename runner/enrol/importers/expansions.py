"""Fills in `$NAME`, `${NAME:-default}`, arithmetic, and the `$(...)` that only work out a path. Nothing is run."""

import ast
import contextlib
import operator
import posixpath
import re
from collections.abc import Mapping, Sequence

from ...errors import UsageError
from . import shell
from .shell import UNKNOWN, Word

Variables = Mapping[str, Sequence[str]]
"""An array has several values, and any other variable one."""

PROJECT = "\1"
"""Starts a path that is known from the project's folder on."""

_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*|[0-9])(?:\[([@*0])\])?(?::?[-=](.*)|(%/\*)|:?\?.*)?\}?", re.DOTALL)
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
_MAX_DEPTH = 8


def expand(word: Word, variables: Variables, split: bool = True, depth: int = 0) -> list[str]:
    """The words that `word` becomes. The value of an assignment is not `split`."""
    words: list[str | None] = [None]
    for part in word:
        pieces = _values(part.text, variables, depth + 1) if part.is_expansion else [part.text]
        if part.is_expansion and split and not part.is_quoted:
            pieces = re.split(r"\s+", " ".join(pieces))
        for index, piece in enumerate(pieces if split else [" ".join(pieces)]):
            if index:
                words.append(None)
            if piece or part.is_quoted:
                words[-1] = (words[-1] or "") + piece
    return [text for text in words if text is not None]


def from_project(text: str) -> str:
    """`text` with its paths written from the project's folder, where a job runs."""
    return re.sub(rf"{PROJECT}[^\s:,]*", lambda path: posixpath.normpath(path[0].replace(PROJECT, ".")), text)


def _values(reference: str, variables: Variables, depth: int) -> Sequence[str]:
    if depth > _MAX_DEPTH:
        return [_unknown(reference)]
    if named := _REFERENCE.fullmatch(reference):
        name, index, default, folder = named.groups()
        values = variables.get(name)
        if values and any(values):
            return [f"{values[0]}/.."] if folder else values[:1] if index == "0" else values
        if default is not None:
            return expand(shell.quoted(default.removesuffix("}").strip("\"'")), variables, False, depth)
        return [_unknown(reference)] if values is None else values
    value = None
    with contextlib.suppress(UsageError):
        if reference.startswith("$(("):
            value = _sum("".join(expand(shell.quoted(reference[2:-1]), variables, False, depth)), variables)
        elif reference.startswith(("$(", "`")):
            value = _output(reference[1:-1].removeprefix("("), variables, depth)
    return [_unknown(reference) if value is None or UNKNOWN in value else value]


def _output(script: str, variables: Variables, depth: int) -> str | None:
    """What the commands print, if all that they do is to work out a path."""
    folder, output = "".join(variables.get("PWD", PROJECT)), None
    for command in shell.commands(script, ""):
        argv = [text for word in command.words for text in expand(word, variables, depth=depth)]
        match [word for word in argv if not word.startswith("-") and word != "CDPATH="]:
            case ["cd", path]:
                folder = path if path.startswith((PROJECT, "/", "~")) else f"{folder}/{path}"
            case ["pwd"]:
                output = folder
            case ["git", "rev-parse"] if "--show-toplevel" in argv:
                output = PROJECT
            case ["dirname", path]:
                output = f"{path}/.." if path.startswith(PROJECT) else posixpath.dirname(path) or "."
            case ["realpath" | "readlink" | "which", path]:
                output = path
            case _:
                return None
    return output


def _sum(expression: str, variables: Variables) -> str | None:
    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](value(node.left), value(node.right)))
        return int("".join(variables[node.id]) if isinstance(node, ast.Name) else ast.unparse(node))

    try:
        return str(value(ast.parse(expression, mode="eval").body)) if len(expression) < 200 else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def _unknown(reference: str) -> str:
    """A short form of the reference that stays one word, also where a nested shell reads it again."""
    if not re.fullmatch(r"\$\{?[\w@*?$!#\[\]]+\}?|<[\w-]+>", reference):
        start = re.search(r"[\w./-]+", reference)
        reference = f"$({start[0] if start else ''}...)"
    return f"{UNKNOWN}{reference}{UNKNOWN}"
