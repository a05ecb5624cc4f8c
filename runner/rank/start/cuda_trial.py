"""Tries whether CUDA starts in a fork of this process."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

_PATIENCE = 60


def cuda_problem() -> str:
    """Start CUDA in a throwaway child: nothing else shows for sure that no import has done so here."""
    torch: Any = sys.modules.get("torch")
    if not torch or not (torch.version.cuda or torch.version.hip):
        return ""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        signal.alarm(_PATIENCE)
        try:
            torch.cuda.init()
            torch.cuda.get_device_properties(0)
        except BaseException as error:
            os.write(writing, f"{type(error).__name__}: {error}"[:500].encode(errors="replace"))
        os._exit(0)
    os.close(writing)
    with open(reading, errors="replace") as said:
        problem = said.read()
    return "the trial was killed" if os.waitpid(child, 0)[1] else problem
