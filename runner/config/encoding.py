"""Reads the text files that users write, however their editor saved them."""

from pathlib import Path

from ..agent.base.encoding import decode
from ..errors import UsageError

MAX_BYTES = 1 << 20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None


def decode_text(data: bytes, source: str) -> str:
    """`data` as text with plain newlines. `source` names it in errors."""
    if len(data) > MAX_BYTES:
        raise UsageError(f"{source} is larger than the limit of 1 MiB.", "Check that it is the right file.")
    try:
        text = decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source}, line {line}: this is not UTF-8 text.", "Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{source} holds NUL characters, so it is not UTF-8 text.", "Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
