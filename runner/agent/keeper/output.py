"""Writes the keeper's log: splits what ranks print into lines, and outlasts a full disk."""

import collections
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from ..model.logfile import FINISHED, MAX_LINE, TRANSIENT

MAX_LOG = 16 << 30
MAX_BACKLOG = 16 << 20
"""Bytes held in memory while the disk is full."""
_BREAK = re.compile(rb"(\r*\n|\r)")

Line = tuple[str, bytes]


class LineSplitter:
    """Splits one stream's bytes into lines. A line that ends in a carriage return is marked as temporary."""

    def __init__(self) -> None:
        self._open = b""
        self._shown = b""
        self.recent: collections.deque[bytes] = collections.deque(maxlen=40)

    def feed(self, data: bytes) -> list[Line]:
        data = self._open + data
        if b"\r" in data:
            *parts, self._open = _BREAK.split(data.rstrip(b"\r"))
            # Whether a last carriage return is half of a newline shows only with the next byte.
            self._open += b"\r" * data.endswith(b"\r")
            pairs = zip(parts[::2], parts[1::2], strict=True)
            lines = [(TRANSIENT if end == b"\r" else FINISHED, text) for text, end in pairs]
            lines = [(mark, text) for mark, text in lines if mark == FINISHED or text not in (b"", self._shown)]
        else:
            *parts, self._open = data.split(b"\n")
            lines = [(FINISHED, text) for text in parts]
        if len(data) > MAX_LINE:
            lines = [(mark, piece) for mark, text in lines for piece in _pieces(text)]
            *whole, self._open = _pieces(self._open)
            lines += [(FINISHED, piece) for piece in whole]
        if lines:
            self._shown = b""
            self.recent.extend(text for mark, text in lines[-40:] if mark == FINISHED)
        return lines

    def unfinished(self) -> list[Line]:
        """The line in progress, unless it has been given before."""
        text = self._open.rstrip(b"\r")
        # A row of dots that never ends would else be stored again, whole, for every dot.
        only_grew_a_little = len(self._shown) > 200 and len(text) < 1.25 * len(self._shown)
        if text in (b"", self._shown) or only_grew_a_little:
            return []
        self._shown = text
        return [(TRANSIENT, text)]

    def close(self) -> list[Line]:
        return self.feed(b"\n") if self._open.rstrip(b"\r") else []


def _pieces(text: bytes) -> list[bytes]:
    pieces = []
    while len(text) > MAX_LINE:
        # Back to the start of a UTF-8 character.
        cut = next((at for at in range(MAX_LINE, MAX_LINE - 4, -1) if text[at] & 0xC0 != 0x80), MAX_LINE)
        pieces.append(text[:cut])
        text = text[cut:]
    return [*pieces, text]


def _open(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)


class LogWriter:
    """Appends to the log. `truncated` is told, once, why lines are being dropped."""

    def __init__(self, path: Path, clock: Callable[[], float], truncated: Callable[[str], None]) -> None:
        self.attempt = 0
        self._path, self._file = path, _open(path)
        self._clock, self._truncated = clock, truncated
        self._backlog = bytearray()
        self._accepted = self._dropped = 0
        self._problem = ""

    def restore(self) -> None:
        """Write the log anew if it was deleted, from the descriptor that still holds it."""
        if self._path.exists():
            return
        deleted, self._file, copied = self._file, _open(self._path), 0
        with contextlib.suppress(OSError):
            while sent := os.write(self._file, os.pread(deleted, 1 << 20, copied)):
                copied += sent
        os.close(deleted)

    def note(self, text: str) -> None:
        """Log a line of the keeper's own."""
        self.add(None, [(FINISHED, f"rankdeck: {line}".encode(errors="replace")) for line in text.splitlines()])

    def add(self, rank: int | None, lines: list[Line]) -> None:
        if not lines:
            return
        head = f"{self._clock():.3f} {self.attempt} {'-' if rank is None else rank} ".encode()
        data = b"".join([b"%s%s%s\n" % (head, mark.encode(), text) for mark, text in lines])
        if self._accepted > MAX_LOG or len(self._backlog) > MAX_BACKLOG:
            if not self._dropped:
                reason = self._problem or f"it has reached the limit of {MAX_LOG >> 30} GiB"
                self._backlog += b"%s|rankdeck: lines are missing from here on: %s\n" % (head, reason.encode())
                self._truncated(f"lines are missing from the log: {reason}")
            self._dropped += len(lines)
        else:
            if self._dropped:
                self._backlog += b"%s|rankdeck: the log goes on; %d lines are missing\n" % (head, self._dropped)
                self._dropped = 0
            self._backlog += data
            self._accepted += len(data)
        self.flush()

    def flush(self) -> None:
        try:
            while self._backlog:
                del self._backlog[: os.write(self._file, self._backlog)]
            self._problem = ""
        except OSError as error:
            self._problem = str(error.strerror)

    def finish(self) -> None:
        self.flush()
        if self._backlog:
            self._truncated(f"the last {len(self._backlog):,} bytes are missing from the log: {self._problem}")
