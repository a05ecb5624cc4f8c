"""Removes the copies of rankdeck's code that other releases left in this node's cache."""

import contextlib
import functools
import os
import re
import threading
import time
from pathlib import Path

from . import places

KEEP = 30 * 86400
"""Seconds for which an unused copy stays. Its folder's time says when it was last used."""
_FIRST_PAUSE, _INTERVAL = 2.0, 3600.0
_COPY = re.compile(r"code-([0-9a-f]{16})(\.removing)?")


@functools.cache
def tend_in_background() -> None:
    """Touch our code folder hourly, and remove unused ones.

    Machines that share this home folder cannot see our processes, so only its mtime stops them deleting it.
    """

    def repeat() -> None:
        time.sleep(_FIRST_PAUSE)
        while True:
            tend(places.code_folder())
            time.sleep(_INTERVAL)

    threading.Thread(target=repeat, daemon=True).start()


def tend(own: Path) -> None:
    """Mark the copy `own` as used, and remove the other copies that have been unused for `KEEP` seconds."""
    if not _COPY.fullmatch(own.name):
        return
    with contextlib.suppress(OSError):
        os.utime(own)
        for copy in sorted(own.parent.iterdir(), reverse=True):
            with contextlib.suppress(OSError):
                name = _COPY.fullmatch(copy.name)
                if name and (name[2] or (time.time() - copy.lstat().st_mtime > KEEP and not _in_use(name[1]))):
                    _remove(copy)


def _in_use(digest: str) -> bool:
    """Whether a process runs from that copy. Each names its copy on its command line or in its environment."""
    import psutil

    return any(digest in str(process.info) for process in psutil.process_iter(["cmdline", "environ"]))


def _remove(copy: Path) -> None:
    import shutil

    # Renamed first: this process may end at any moment, and half a copy would pass for a whole one.
    shutil.rmtree(copy.rename(copy.with_suffix(".removing")))
