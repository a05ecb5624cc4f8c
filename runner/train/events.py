"""What the trainer tells its keeper and its user, and how it hears that it must stop."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..rank.events import tell

_LONGEST_MESSAGE = 4000


def _send(event: str, **details: object) -> None:
    if path := os.environ.get("RANKDECK_EVENTS"):
        tell(path, event, **details)


def report_error(message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)
    _send("error", message=message[:_LONGEST_MESSAGE])


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def saving() -> Iterator[None]:
    _send("saving", active=True)
    try:
        yield
    finally:
        _send("saving", active=False)


class Stop:
    """Turns SIGTERM and SIGINT into a request to save and stop. Before training, they end the process at once.

    By itself the trainer then exits with 0. Under a keeper that would read as success, so there the rank dies of
    the signal. The keeper knows whether it sent that signal itself.
    """

    def __init__(self) -> None:
        self._signal: int | None = None
        self._training = False
        self._has_keeper = "RANKDECK_KEEPER" in os.environ

    @property
    def requested(self) -> bool:
        return self._signal is not None

    def listen(self) -> None:
        if self._has_keeper:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        else:
            self._catch_signals()

    def begin_training(self) -> None:
        self._training = True
        if self._has_keeper:
            self._catch_signals()

    def end_unfinished(self) -> None:
        """Die of the signal that cut the run short, if this rank got it and has a keeper."""
        if self._has_keeper and self._signal is not None:
            signal.signal(self._signal, signal.SIG_DFL)
            signal.raise_signal(self._signal)

    def _catch_signals(self) -> None:
        # Python's handlers do not run while torch waits for a peer in C++, but a thread does.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._watch, args=(reader,), daemon=True).start()

    def _watch(self, reader: int) -> None:
        interrupted = False
        while True:
            number = os.read(reader, 1)[0]
            if number not in (signal.SIGTERM, signal.SIGINT):
                continue
            self._signal = number
            if not self._training:
                os._exit(0)
            if number == signal.SIGINT:
                if interrupted:
                    os._exit(128 + number)
                interrupted = True
