"""Picks out of a log of any size and encoding the few lines that are worth reading closely."""

import codecs
from collections import Counter, deque
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import BinaryIO

from ..agent.base.encoding import encoding_of
from .lines import is_error_line
from .messages import letters, phrasebook
from .notes import FACTS

LINE_LIMIT = 4096
"""A longer line is read in pieces, like one that a terminal wrapped."""
_CHUNK = 1 << 18
_ENDS = 2000
"""So many lines at the start and at the end are always read."""
_AROUND = 60
"""So many are read before and after a line that matters."""
_REPEATS = 20
"""A line that differs only in its numbers from so many earlier ones says nothing new."""
_REMEMBERED = 100_000
_COMMON_WORDS = (
    *(b"error", b"exception", b"traceback", b"fail", b"nccl", b"cuda", b"signal", b"socket", b"connect"),
    *(b"notfound", b"timedout", b"timeout", b"memory", b"nosuch", b"support", b"mismatch", b"kill", b"exit"),
    *(b"denied", b"nvidia", b"nvml", b"gloo", b"sleep", b"suspend", b"checkpoint", b"local", b"valid", b"conda"),
)


@cache
def _keywords() -> tuple[bytes, ...]:
    """Few literals, one of which is in every line that can matter."""
    rare = {anchor for anchor in phrasebook().anchors if not any(word in anchor for word in _COMMON_WORDS)}
    return (*_COMMON_WORDS, *sorted(rare))


@lru_cache(maxsize=2048)
def _shape_has_keyword(shape: bytes) -> bool:
    return any(word in shape for word in _keywords()) or any(
        word.encode() in shape for words, _ in FACTS.values() for word in words
    )


def has_keyword(text: str) -> bool:
    """A quick test that rules out most lines."""
    return _shape_has_keyword(letters(text.encode()))


def telling_lines(stream: BinaryIO) -> Iterator[str]:
    """Both ends of the log, and what lies around anything new and suspicious between them."""
    sieve = _Sieve()
    skipped: deque[bytes] = deque(maxlen=_ENDS)
    read_until = _ENDS
    for block in _blocks(stream):
        block_lines = block.split(b"\n")
        chosen = block_lines[:read_until]
        for index in sieve.suspects(block, block_lines):
            if index > read_until:
                skipped.extend(block_lines[read_until:index])
                chosen.extend(reversed([skipped.pop() for _ in range(min(_AROUND, len(skipped)))]))
                skipped.clear()
                read_until = index
            chosen.extend(block_lines[read_until : index + _AROUND])
            read_until = max(read_until, index + _AROUND)
        skipped.extend(block_lines[read_until:][-_ENDS:])
        read_until = max(0, read_until - len(block_lines))
        yield from (line.decode(errors="replace") for line in chosen)
    yield from (line.decode(errors="replace") for line in skipped)


class _Sieve:
    """Searches only line shapes that it has not seen: a training log has few."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._repeats: Counter[bytes] = Counter()

    def suspects(self, block: bytes, block_lines: list[bytes]) -> list[int]:
        """The indices of the lines that may matter, in order."""
        shapes = letters(block).split(b"\n")
        last_index = dict(zip(shapes, range(len(shapes)), strict=True))
        if len(self._seen) > _REMEMBERED or len(self._repeats) > _ENDS:
            self._seen.clear()
            self._repeats.clear()
        new = [shape for shape in last_index if hash(shape) not in self._seen]
        self._seen.update(map(hash, new))
        for shape in _with_keyword(b"\n".join(new)):
            text = block_lines[last_index[shape]].decode(errors="replace")
            if is_error_line(text) or any(anchor in shape for anchor in phrasebook().anchors):
                self._repeats[shape] = 0
        wanted = [shape for shape in self._repeats.keys() & last_index.keys() if self._repeats[shape] < _REPEATS]
        self._repeats.update(wanted)
        return sorted(last_index[shape] for shape in wanted)


def _with_keyword(text: bytes) -> set[bytes]:
    found = set()
    for word in _keywords():
        position = text.find(word)
        while position >= 0:
            end = text.find(b"\n", position)
            end = len(text) if end < 0 else end
            found.add(text[text.rfind(b"\n", 0, position) + 1 : end])
            position = text.find(word, end)
    return found


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    """Whole lines of bounded length, in UTF-8 and joined by newlines."""
    rest = b""
    for chunk in _utf8_chunks(stream):
        data = rest + chunk
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        data = _fold(data)
        block, newline, rest = data.rpartition(b"\n")
        if newline:
            yield block
    if rest:
        yield rest


def _fold(data: bytes) -> bytes:
    """Break the lines that are over the limit."""
    pieces = []
    start = position = 0
    while len(data) - position > LINE_LIMIT:
        newline = data.rfind(b"\n", position, position + LINE_LIMIT + 1)
        if newline >= 0:
            position = newline + 1
        else:
            position += LINE_LIMIT
            pieces.append(data[start:position])
            start = position
    return b"\n".join([*pieces, data[start:]])


def _utf8_chunks(stream: BinaryIO) -> Iterator[bytes]:
    chunk = b""
    while len(chunk) < 4 and (more := stream.read(_CHUNK)):
        chunk += more
    encoding = encoding_of(chunk)
    # UTF-8 is passed on undecoded: most of a long log is never read as text.
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace") if encoding != "utf-8" else None
    while chunk:
        yield decoder.decode(chunk).encode() if decoder else chunk
        chunk = stream.read(_CHUNK)
