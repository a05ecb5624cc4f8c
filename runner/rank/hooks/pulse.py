"""Tells the keeper, from inside a rank, where the script is and how many collectives it has entered."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from ..events import tell
from .steps import clock

T = TypeVar("T")
_INTERVAL = 1.0
_FAILURES_TO_REPORT = 3
_LIBRARY = ("site-packages/", "dist-packages/", "/lib/python3", "<frozen", "rankdeck/runner/rank/")


def start(events: str) -> None:
    # Not through `threading`, so that a script that joins all its threads does not find this one.
    _thread.start_new_thread(_report_changes, (events, _thread.get_ident()))


def _report_changes(events: str, main_thread: int) -> None:
    counter = _PrivateCall(_collectives, "collectives cannot be counted, so a hang may be missed or name no rank")
    recorder = _PrivateCall(_nccl_is_unfinished, "a hang with every rank inside one NCCL collective may be missed")
    before = reported = None
    while True:
        time.sleep(_INTERVAL)
        clock.report()
        now = _position(sys._current_frames().get(main_thread)), counter.ask((None, 0, False))
        (_, place, waiting), (count, in_all_groups, spins) = now
        # NCCL's calls return at once. The script then waits wherever it next needs the GPU, as in `loss.item()`.
        if spins and in_all_groups and not waiting and now == before:
            waiting = recorder.ask(False)
        before = now
        if (now, waiting) != reported:
            reported = now, waiting
            tell(events, "pulse", place=place, waiting=waiting, collectives=count, spins=spins)


class _PrivateCall:
    """A question that needs torch's private calls. If it keeps failing, the log says once what is `lost`."""

    def __init__(self, question: Callable[[], Any], lost: str) -> None:
        self._question, self._lost, self._failures = question, lost, 0

    def ask(self, unknown: T) -> T:
        try:
            answer: T = self._question()
        except Exception as error:
            # One failure means little: the script may be making or destroying a group just now.
            self._failures += 1
            if self._failures == _FAILURES_TO_REPORT and os.environ.get("LOCAL_RANK", "0") == "0":
                with contextlib.suppress(OSError):
                    os.write(2, f"rankdeck: with this torch, {self._lost} ({error})\n".encode())
            return unknown
        if self._failures < _FAILURES_TO_REPORT:
            self._failures = 0
        return answer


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


def _collectives() -> tuple[int | None, int, bool]:
    """Collectives entered in the groups that hold every rank, those entered in any group, and whether one uses NCCL.

    Only the first number can be compared between ranks.
    """
    distributed: Any = sys.modules.get("torch.distributed")
    # torch may be absent or half imported.
    if not hasattr(distributed, "is_initialized") or not distributed.is_initialized():
        return None, 0, False
    counts = {
        group: group._get_sequence_number_for_group() for group in list(distributed.distributed_c10d._world.pg_map)
    }
    shared = sum(count for group, count in counts.items() if group.size() == distributed.get_world_size())
    return shared, sum(counts.values()), any("nccl" in distributed.get_backend_config(group) for group in counts)


def _nccl_is_unfinished() -> bool:
    """Whether torch's flight recorder knows of an NCCL operation that was queued and has not completed."""
    dump = sys.modules["torch"]._C._distributed_c10d._dump_nccl_trace_json(includeCollectives=False)
    if not (groups := json.loads(dump).get("pg_status")):
        raise LookupError("its flight recorder is empty; TORCH_NCCL_TRACE_BUFFER_SIZE=2000 turns it on")
    return any(
        int(group["last_enqueued_collective"]) > int(group["last_completed_collective"]) for group in groups.values()
    )
