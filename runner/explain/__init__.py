"""Reads torchrun, NCCL and Gloo logs and ranks the causes of a failure.

`stream` picks the lines of a file that can matter, `reader` turns lines into clues and exceptions,
`candidates` weighs the causes behind a clue, and `ranking` orders the findings.
"""

import re
from typing import BinaryIO

from ..findings import Finding
from .lines import is_error_line
from .messages import is_consequence
from .notes import Notes
from .ranking import rank
from .reader import LogReader
from .stream import LINE_LIMIT, telling_lines

__all__ = ["Explainer", "explain_stream", "is_consequence", "is_error_line"]

_LINE_BREAK = re.compile(r"\r\n|[\r\n]")


class Explainer:
    """Takes the logs of one run, in any order and of any size."""

    def __init__(self) -> None:
        self._notes = Notes()
        self._readers: dict[str | None, LogReader] = {}

    def feed(self, text: str, node: str | None = None) -> None:
        """Read one line. Lines of different nodes may be interleaved."""
        if node not in self._readers:
            self._readers[node] = LogReader(self._notes, node)
        reader = self._readers[node]
        for line in _LINE_BREAK.split(text.rstrip("\r\n")):
            for start in range(0, len(line), LINE_LIMIT):
                reader.read(line[start : start + LINE_LIMIT])

    def end_log(self, node: str | None = None) -> None:
        """Say that the node's next line is from another file, and so does not come after those fed so far."""
        self._readers.pop(node, None)

    def findings(self) -> list[Finding]:
        """What the lines so far show, the most likely cause first."""
        return rank(self._notes)


def explain_stream(explainer: Explainer, binary_stream: BinaryIO, node: str | None = None) -> None:
    """Feed one whole log, in bounded memory."""
    explainer.end_log(node)
    for line in telling_lines(binary_stream):
        explainer.feed(line, node)
    explainer.end_log(node)
