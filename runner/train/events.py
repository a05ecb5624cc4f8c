"""What the trainer tells its keeper and its user, and how it hears that it must stop."""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# A write to a FIFO is atomic only up to PIPE_BUF.
_LONGEST_EVENT = 4000


def _send(line: str) -> None:
    path = os.environ.get("RANKDECK_EVENTS")
    if not path:
        return
    with suppress(OSError):
        fifo = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(fifo, f"{line}\n".encode())
        finally:
            os.close(fifo)


def report_error(message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)
    while len(line := json.dumps({"event": "error", "message": message})) >= _LONGEST_EVENT - 1:
        message = message[: len(message) * 9 // 10]
    _send(line)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def saving() -> Iterator[None]:
    _send(json.dumps({"event": "saving", "active": True}))
    try:
        yield
    finally:
        _send(json.dumps({"event": "saving", "active": False}))


class Stop:
    """A request to stop. Until `training` is set there is nothing to save, so a signal ends the process."""

    def __init__(self) -> None:
        self.requested = False
        self.training = False

    def listen(self) -> None:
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
            self.requested = True
            if not self.training:
                os._exit(0)
            if number == signal.SIGINT:
                if interrupted:
                    os._exit(128 + number)
                interrupted = True
