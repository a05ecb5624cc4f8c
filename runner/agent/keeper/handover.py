"""What a keeper does around its attempts: take over from its predecessor, and watch the code."""

import asyncio
import contextlib
import os
from pathlib import Path

from ..model.record import folder_name
from ..model.run_folder import ControlRequest, RunFolder, runs_folder
from ..model.spec import RunSpec

_MAX_SOURCES = 5000


def stop_generations(project: str, run: str, below: int, superseded: bool = True) -> list[RunFolder]:
    """Tell the run's keepers on this machine to stop, if their generation is lower than `below`. Returns them all."""
    names = tuple(folder_name(run, generation, "") for generation in range(1, below))
    earlier = [RunFolder(path) for path in runs_folder(project).glob(f"{run}.*") if path.name.startswith(names)]
    for other in earlier:
        with contextlib.suppress(OSError):
            other.connect(1, ControlRequest("stop", superseded=superseded)).close()
    return earlier


async def end_predecessors(spec: RunSpec) -> float:
    """Stop this run's earlier keepers on this machine, and wait until their ranks are gone. Returns their last time."""
    earlier = stop_generations(spec.project, spec.id, spec.generation)
    for other in earlier:
        while other.is_alive() and (record := other.read()) and record.phase != "ended":
            await asyncio.sleep(0.01)
    return max((record.updated for other in earlier if (record := other.read())), default=0)


def source_stamps(workdir: str) -> dict[str, tuple[int, int]]:
    """The size and time of the project's Python files, to notice that an attempt would run other code."""
    stamps: dict[str, tuple[int, int]] = {}
    for visited, (parent, folders, files) in enumerate(os.walk(workdir)):
        if visited > _MAX_SOURCES:
            break
        foreign = {"pyvenv.cfg", "conda-meta", ".rankdeck-output"} & {*files, *folders}
        folders[:] = [] if foreign else sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in files if name.endswith(".py") and not foreign):
            with contextlib.suppress(OSError):
                status = path.stat()
                stamps[str(path.relative_to(workdir))] = status.st_size, status.st_mtime_ns
    return stamps
