"""Matches the catalogue's phrases against log text, whatever its case, spacing and line wraps."""

import re
import string
from collections.abc import Iterable, Iterator

_TO_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_NOT_LETTERS = bytes(set(range(256)) - set(string.ascii_letters.encode()) - {ord("\n")})
_WILDCARDS = {"*": ".{0,160}?", "#": r"\d+"}


def squash(text: str) -> str:
    """Drops case and spaces, so that a message reads the same wherever a terminal or a person wrapped it."""
    return "".join(text.lower().replace("’", "'").split())


def letters(data: bytes) -> bytes:
    """Keeps only letters, in lower case, and newlines: the lines of a training loop then repeat exactly."""
    return data.translate(_TO_LOWER, _NOT_LETTERS)


class Phrase:
    """Text in which `*` stands for any text and `#` for a number."""

    def __init__(self, text: str) -> None:
        pieces = re.split(r"([*#])", squash(text))
        self.anchor = max(pieces, key=len)
        whole_number = r"(?!\d)" if text[-1].isdigit() else ""
        self.pattern = "".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces) + whole_number


class Phrasebook:
    """Many named phrases, searched together."""

    def __init__(self, entries: Iterable[tuple[str, Iterable[str]]]) -> None:
        self._phrases = [(name, Phrase(text)) for name, texts in entries for text in texts]
        self.anchors = frozenset(letters(phrase.anchor.encode()) for _, phrase in self._phrases)

    def find(self, squashed: str, new_from: int = 0) -> Iterator[tuple[str, int]]:
        """The name and start of each phrase that ends after `new_from`."""
        for name, phrase in self._phrases:
            if phrase.anchor in squashed:
                # A match within the new text wins over one that a wildcard stretches back from it.
                pattern = re.compile(phrase.pattern)
                match = pattern.search(squashed, new_from) or pattern.search(squashed)
                if match and match.end() > new_from:
                    yield name, match.start()
