"""A log of any length that can be read at any line, in memory that does not grow with it."""

import bisect
import functools
import marshal
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import platformdirs

from .logs import LogLine

BLOCK_LINES = 512
_BLOCK_CHARACTERS = 1 << 18
NOT_KEPT = "(skipped: no room on this machine's disk; `rankdeck logs` has the line)"


class StoredLine(NamedTuple):
    """A line as it is shown. `copies` counts the ranks that printed it, where equal lines are folded."""

    time: float
    node: str
    attempt: int
    rank: int | None
    text: str
    copies: int = 1


class LogStore:
    """Finished lines, then each rank's unfinished one. Older lines are compressed into a nameless file."""

    def __init__(self) -> None:
        self.version = 0
        self.unfinished: dict[tuple[str, int | None], StoredLine] = {}
        self._tail: list[StoredLine] = []
        self._tail_characters = 0
        self._starts = [0]
        self._offsets = [0]
        self._file: IO[bytes] | None = None
        self._block = functools.lru_cache(maxsize=8)(self._load)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
        self._block.cache_clear()

    @property
    def finished(self) -> int:
        return self._starts[-1] + len(self._tail)

    def __len__(self) -> int:
        return self.finished + len(self.unfinished)

    def __getitem__(self, index: int) -> StoredLine:
        if index >= self.finished:
            return list(self.unfinished.values())[index - self.finished]
        number = bisect.bisect_right(self._starts, index) - 1
        return self._entries(number)[index - self._starts[number]]

    def add(self, lines: Iterable[LogLine]) -> None:
        for time, node, attempt, rank, text, transient, is_event in lines:
            if is_event:
                continue
            before = self.unfinished.get((node, rank)) if self.unfinished else None
            if before and before.attempt != attempt:
                self.append(before)
            if transient:
                self.unfinished[node, rank] = StoredLine(time, node, attempt, rank, text)
            else:
                if before:
                    del self.unfinished[node, rank]
                self.append(StoredLine(time, node, attempt, rank, text))
        self.version += 1

    def append(self, entry: StoredLine) -> None:
        self._tail.append(entry)
        self._tail_characters += len(entry.text)
        # Half stays in memory, so that recent lines can still be folded.
        if len(self._tail) >= 2 * BLOCK_LINES or self._tail_characters > 2 * _BLOCK_CHARACTERS:
            self._seal((len(self._tail) + 1) // 2)

    def count_copy(self, index: int) -> bool:
        """Note that another rank printed the line at `index`. False if that line is on disk already."""
        at = index - self._starts[-1]
        if at >= 0:
            self._tail[at] = self._tail[at]._replace(copies=self._tail[at].copies + 1)
        return at >= 0

    def piece(self, start: int) -> Sequence[StoredLine]:
        """Some finished lines from `start` on, few enough to deal with between two keys."""
        number = bisect.bisect_right(self._starts, start) - 1
        return self._entries(number)[start - self._starts[number] :]

    def search(self, matches: Callable[[str], object], start: int, backwards: bool = False) -> Iterator[int | None]:
        """The matching lines from `start` on, or down. None comes after each piece, as a chance to pause."""
        while 0 <= start < len(self):
            if start >= self.finished:
                first, entries = start, [self[start]]
            else:
                number = bisect.bisect_right(self._starts, start) - 1
                first, entries = self._starts[number], list(self._entries(number))
            indices = range(start, first - 1, -1) if backwards else range(start, first + len(entries))
            yield from (index for index in indices if matches(entries[index - first].text))
            yield None
            start = first - 1 if backwards else first + len(entries)

    def _entries(self, number: int) -> Sequence[StoredLine]:
        return self._tail if number == len(self._starts) - 1 else self._block(number)

    def _seal(self, count: int) -> None:
        block, self._tail = self._tail[:count], self._tail[count:]
        self._tail_characters = sum(len(entry.text) for entry in self._tail)
        data = zlib.compress(marshal.dumps(list(zip(*block, strict=True))), 1)
        try:
            self._file = self._file or _nameless_file()
            complete = os.pwrite(self._file.fileno(), data, self._offsets[-1]) == len(data)
        except OSError:
            complete = False
        self._starts.append(self._starts[-1] + count)
        self._offsets.append(self._offsets[-1] + len(data) * complete)

    def _load(self, number: int) -> Sequence[StoredLine]:
        start, end = self._offsets[number : number + 2]
        if start == end or not self._file:
            return [StoredLine(0, "", 0, None, NOT_KEPT)] * (self._starts[number + 1] - self._starts[number])
        columns = marshal.loads(zlib.decompress(os.pread(self._file.fileno(), end - start, start)))
        return list(map(StoredLine._make, zip(*columns, strict=True)))


def _nameless_file() -> IO[bytes]:
    # The cache comes first because /tmp is often memory.
    try:
        return tempfile.TemporaryFile(dir=platformdirs.user_cache_dir("rankdeck", ensure_exists=True))
    except OSError:
        return tempfile.TemporaryFile()
