"""The keeper's parent. It does nothing until the keeper dies, and then leaves no rank running unwatched."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from ..base import processes
from ..base.daemons import module_command
from ..model.run_folder import RunFolder
from . import remains

_GUARD = """
import os, sys
while (ended := os.wait())[0] != int(sys.argv[1]): pass
if ended[1]: os.execv(sys.executable, [*os.environ["RANKDECK_CLEAN_UP"].split("\\n"), str(ended[1])])
"""


def split_off(folder: RunFolder, close: Iterable[int]) -> None:
    """Fork. The child returns, to be the keeper; the parent becomes its guard."""
    processes.adopt_orphans()
    if not (keeper := os.fork()):
        return
    for descriptor in (0, *close):
        os.close(descriptor)
    # A bare interpreter under another name: small, and not hit by whatever is aimed at the keeper.
    environment = {**os.environ, "RANKDECK_CLEAN_UP": "\n".join(module_command("keeper.guard", str(folder.path)))}
    os.execve(sys.executable, [sys.executable, "-I", "-S", "-c", _GUARD, str(keeper), "rankdeck-guard"], environment)


def main() -> None:
    folder, code = RunFolder(Path(sys.argv[1])), os.waitstatus_to_exitcode(int(sys.argv[2]))
    record = folder.read()
    if not (record and record.container):
        processes.kill_all(lambda: processes.below(psutil.Process()), remains.KILL_TIME)
    if record:
        remains.close_abandoned(
            folder, record, f"was killed by {processes.signal_name(code)}" if code < 0 else "crashed"
        )
