"""The part of a log that a user asked for: some nodes or ranks, one attempt, equal lines folded."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from ..config.model import suggestion
from ..errors import UsageError
from .log_store import LogStore, StoredLine

FOLD_SECONDS = 5.0
_RANK_PREFIX = re.compile(r"^\[rank\d+\]:")
_REMEMBERED = 500


@dataclass(frozen=True)
class Choice:
    """A line is kept if its node or its rank is named, or if none are."""

    nodes: frozenset[str] = frozenset()
    ranks: frozenset[int] = frozenset()
    attempt: int | None = None
    fold: bool = False

    def keeps(self, entry: StoredLine) -> bool:
        named = entry.node in self.nodes or entry.rank in self.ranks or not (self.nodes or self.ranks)
        return named and self.attempt in (None, entry.attempt)


def parse_sources(text: str, nodes: Collection[str]) -> tuple[frozenset[str], frozenset[int]]:
    """Node names and rank numbers, as in `laptop 0,3`."""
    words = set(text.replace(",", " ").split())
    ranks = {word for word in words if word not in nodes and re.fullmatch("[0-9]{1,6}", word)}
    if unknown := sorted(words - ranks - set(nodes)):
        raise UsageError(f"`{unknown[0]}` is neither a rank nor a node of this run.", suggestion(unknown[0], nodes))
    return frozenset(words - ranks), frozenset(map(int, ranks))


class Selection:
    """Fills `store` with the chosen lines of `source`, a piece with each `advance`."""

    def __init__(self, source: LogStore, choice: Choice) -> None:
        self.source, self.choice, self.store = source, choice, LogStore()
        self.done = 0
        self._version = -1
        # For each recent text: its lines, oldest first, and who has printed each.
        self._recent: dict[str, list[tuple[int, float, set[tuple[str, int | None]]]]] = {}

    def advance(self) -> bool:
        """False if there was nothing to do."""
        if self.done == self.source.finished and self._version == self.source.version:
            return False
        entries = self.source.piece(self.done)
        self.done += len(entries)
        self._version = self.source.version
        for entry in filter(self.choice.keeps, entries):
            if not (self.choice.fold and self._folded(entry)):
                self.store.append(entry)
        unfinished = self.source.unfinished.items()
        self.store.unfinished = {source: entry for source, entry in unfinished if self.choice.keeps(entry)}
        self.store.version += 1
        return True

    def _folded(self, entry: StoredLine) -> bool:
        text, printer = _RANK_PREFIX.sub("", entry.text), (entry.node, entry.rank)
        earlier = [line for line in self._recent.pop(text, ()) if entry.time - line[1] < FOLD_SECONDS][-8:]
        self._recent[text] = earlier
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        for index, _, printers in earlier:
            if printer not in printers and self.store.count_copy(index):
                printers.add(printer)
                return True
        earlier.append((self.store.finished, entry.time, {printer}))
        return False
