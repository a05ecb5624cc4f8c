"""Tells the keeper, from inside a rank, where the script is and how many collectives it has entered."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import time
from types import FrameType

from .events import tell

_INTERVAL = 1.0
_LIBRARY = ("site-packages/", "dist-packages/", "/lib/python3", "<frozen")


def start(events: str) -> None:
    # Not through `threading`, so that a script that joins all its threads does not find this one.
    _thread.start_new_thread(_report_changes, (events, _thread.get_ident()))


def _report_changes(events: str, main_thread: int) -> None:
    reported = None
    while True:
        time.sleep(_INTERVAL)
        now = _position(sys._current_frames().get(main_thread)), _collectives()
        if now != reported:
            (_, place, waiting), (count, spins) = reported = now
            tell(events, "pulse", place=place, waiting=waiting, collectives=count, spins=spins)


def _position(frame: FrameType | None) -> tuple[int, str, bool]:
    """A number that changes as the thread moves, the user's innermost line, and whether it is in a collective."""
    fingerprint, place = 0, ""
    waiting = bool(frame and "torch/distributed/" in frame.f_code.co_filename)
    while frame:
        code = frame.f_code
        fingerprint = hash((fingerprint, id(code), frame.f_lasti))
        if not place and not any(part in code.co_filename for part in _LIBRARY):
            place = f"{os.path.basename(code.co_filename)}:{frame.f_lineno} in {code.co_name}"
        frame = frame.f_back
    return fingerprint, place, waiting


def _collectives() -> tuple[int | None, bool]:
    """How many the default group has entered, and whether it is NCCL's."""
    # torch may be absent, half imported or shutting down, and the counter is not public.
    with contextlib.suppress(Exception):
        distributed = sys.modules["torch.distributed"]
        if distributed.is_initialized():
            return (
                distributed.group.WORLD._get_sequence_number_for_group(),
                "nccl" in distributed.get_backend_config(),
            )
    return None, False
