"""Everything that the commands print. Data goes to stdout, the rest to stderr, and no escape gets through."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

from ...runner.errors import RankdeckError
from ...runner.text import printable

if TYPE_CHECKING:
    from ...runner.findings import Finding
    from ...runner.reporting import Progress

UNKNOWN = "-"
_COLOURS = {"error": "31", "warning": "33", "info": "36"}
_CLEAR_LINE = "\r\x1b[K"
_transient_shown = _asking = False


class Unwritable(RankdeckError):
    """Standard output takes no more. A reader that has had enough, as `head` has, is `expected`."""

    def __init__(self, error: OSError) -> None:
        super().__init__(f"The output cannot be written: {error.strerror}.", "Send it somewhere else.")
        self.expected = isinstance(error, BrokenPipeError)


def _write(stream: TextIO, text: str) -> None:
    global _transient_shown
    if _transient_shown:
        _transient_shown = False
        _write(sys.stderr, _CLEAR_LINE)
    encoding = stream.encoding or "ascii"
    try:
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
    except OSError as error:
        # From now on into nothing, so that neither clearing up nor Python's last flush fails again.
        with open(os.devnull, "w") as nothing:
            os.dup2(nothing.fileno(), stream.fileno())
        # Work such as a stop must not depend on someone listening to its progress.
        if stream is sys.stdout:
            raise Unwritable(error) from None


def _label(stream: TextIO, severity: str) -> str:
    coloured = stream.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[1;{_COLOURS[severity]}m{severity}\x1b[0m" if coloured else severity


def data(text: str = "") -> None:
    _write(sys.stdout, printable(text) + "\n")


def note(text: str) -> None:
    _write(sys.stderr, printable(text) + "\n")


def transient(text: str) -> None:
    """A line of progress that the next output replaces. It is left out where stderr is no terminal."""
    global _transient_shown
    if sys.stderr.isatty() and not _asking:
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        _write(sys.stderr, printable(text).replace("\n", " ")[: width - 1])
        _transient_shown = True


@contextlib.contextmanager
def asking() -> Iterator[None]:
    """Keeps progress off the line on which a question waits."""
    global _asking
    _write(sys.stderr, "")
    _asking = True
    try:
        yield
    finally:
        _asking = False


def as_json(value: object) -> None:
    """Print `value`, which may hold dataclasses, as JSON."""
    import dataclasses
    import json

    _write(sys.stdout, json.dumps(value, indent=2, default=dataclasses.asdict) + "\n")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from ..render import line

    for row in line.table(heading, rows):
        data("".join(text for text, _ in row).rstrip())


def _indented(label: str, text: str) -> str:
    lines = printable(text).strip("\n").split("\n")
    return "".join(f"  {label if not number else '':<6}{line}\n" for number, line in enumerate(lines)) if text else ""


def findings(found: Iterable["Finding"], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    for finding in found:
        title = printable(f"{finding.id}{f' on {finding.node}' if finding.node else ''}: {finding.summary}")
        body = _indented("seen", finding.evidence) + _indented("fix", finding.fix)
        _write(stream, f"{_label(stream, finding.severity)} {title}\n{body}")


def error(failure: RankdeckError) -> None:
    findings(failure.findings, sys.stderr)
    _write(sys.stderr, f"{_label(sys.stderr, 'error')}: {printable(failure.message)}\n")
    if failure.fix:
        note(failure.fix)


def report(news: "str | Progress | Finding") -> None:
    """The `Report` of every command."""
    from ...runner.reporting import Progress

    if isinstance(news, str):
        note(news)
    elif isinstance(news, Progress):
        transient(news.text if news.fraction is None else f"{news.fraction:4.0%} {news.text}")
    else:
        findings([news], sys.stderr)
