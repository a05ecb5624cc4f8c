"""Messages to the keeper, through the named pipes that it has laid out."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import time

# Re-entrant, as a signal handler that saves may interrupt a message.
_writing = _thread.RLock()


def _renew_lock() -> None:
    """A forked child may have inherited the lock while another thread held it."""
    global _writing
    _writing = _thread.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def pipe_path(name: str) -> str:
    return os.path.join(os.environ["RANKDECK_PIPES"], name)


def open_pipe(path: str) -> int:
    """Fails at once, rather than waiting for ever, where the keeper is gone."""
    descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def tell(path: str, event: str, /, **details: object) -> None:
    details.update(event=event, at=time.clock_gettime(time.CLOCK_BOOTTIME))
    # Opened anew each time, since a script may close descriptors that it does not know.
    with _writing, contextlib.suppress(OSError), open(open_pipe(path), "wb") as pipe:
        pipe.write(f"\n{json.dumps(details)}\n".encode())
