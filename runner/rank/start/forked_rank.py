"""Makes a rank that was forked from the waiting Python what a fresh one would be, and runs its script."""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Iterable
from typing import Any

from . import shim
from .attempt import fresh_argv, show_as


def run(command: list[str], printed: bytes, folders: Iterable[str]) -> None:
    """The imports `printed`, and made temporary `folders`."""
    sys.argv[:], sys.orig_argv[:] = [shim.__file__, *command], fresh_argv(command)
    show_as(sys.orig_argv)
    _renew_imported_state()
    # An earlier rank has removed them as it ended.
    for folder in folders:
        os.makedirs(folder, mode=0o700, exist_ok=True)
    # A folder on the path may have come with the sync.
    importlib.invalidate_caches()
    atexit.register(_unfreeze_for_open_files)
    shim.run_rank(printed)


def _unfreeze_for_open_files() -> None:
    """The imports' objects stay frozen, which halves the time to exit. But a file that one holds must be closed."""
    if any(type(each) in (io.BufferedWriter, io.BufferedRandom) and not each.closed for each in gc.get_objects()):
        gc.unfreeze()


def _renew_imported_state() -> None:
    """What these modules draw or read as they are imported. Python's own `random` reseeds itself at a fork."""
    modules: dict[str, Any] = sys.modules
    if numpy_random := modules.get("numpy.random"):
        numpy_random.seed()
    if torch := modules.get("torch"):
        # Not `torch.seed`, which would also give every GPU this seed.
        torch.default_generator.seed()
    if process := modules.get("multiprocessing.process"):
        process.current_process().authkey, process.ORIGINAL_DIR = os.urandom(32), os.getcwd()
