"""Keeps a copy of a workdir's Python files for a run's retries. `rank/start/own_code.py` loads from it."""

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path


def keep(workdir: str, paths: Iterable[str], pipes: Path) -> None:
    """Copy `paths` into the keeper's `pipes` folder, which containers see too and which goes when the run ends."""
    for path in paths:
        copy, unfinished = pipes / "sources" / path, pipes / "sources.part"
        # On a full disk the run goes on without.
        with contextlib.suppress(OSError):
            shutil.copyfile(f"{workdir}/{path}", unfinished)
            copy.parent.mkdir(parents=True, exist_ok=True)
            unfinished.replace(copy)
