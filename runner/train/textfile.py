"""Reads a user's text file in pieces, so that one larger than memory can be read."""

import codecs
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..agent.base.encoding import encoding_of
from .errors import UsageError

PIECE = 2**18


def pieces(path: Path) -> Iterator[str]:
    """The text, with plain line ends. No piece is empty."""
    line, held = 1, ""
    try:
        with path.open("rb") as file:
            decoder = codecs.getincrementaldecoder(encoding_of(file.peek(4)))()
            first = True
            while data := file.read(PIECE):
                last = not file.peek(1)
                text = held + decoder.decode(data, last)
                # The rest of a line end may be in the next piece. DOS ended a file with \x1a.
                whole = text.removesuffix("\x1a") if last else text.rstrip("\r")
                held = text[len(whole) :]
                text = re.sub(r"\r*\n|\r", "\n", whole.removeprefix("\ufeff") if first else whole)
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise UsageError(
                        f"{path}, line {line}: a NUL character is not text. Remove it, or save the file as UTF-8."
                    )
                line, first = line + text.count("\n"), False
                if text:
                    yield text
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error


def lines(text: Iterable[str]) -> Iterator[str]:
    unfinished = ""
    for piece in text:
        *finished, unfinished = (unfinished + piece).split("\n")
        yield from (line + "\n" for line in finished)
    if unfinished:
        yield unfinished


def between_words(text: Iterable[str]) -> Iterator[str]:
    """The same text, cut where tokenizers would also cut it, and without line ends at its start and end."""
    rest = iter(text)
    held = next(rest, "").lstrip("\n")
    for piece in rest:
        gap = re.match(r"(?s).*\S(?= \w)", held) or re.match(r"(?s).*[^\n]", held)
        cut = gap.end() if gap else 0
        if cut:
            yield held[:cut]
        held = held[cut:] + piece
    yield held.rstrip("\n")
