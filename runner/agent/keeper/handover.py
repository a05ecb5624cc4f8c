"""What a keeper does around its attempts: take over from its predecessor, watch the code, announce the end."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ..base import processes
from ..base.environment import process_environment
from ..model import causes
from ..model.layout import base_environment
from ..model.readings import RUN_MARKER
from ..model.record import Record, folder_name
from ..model.requests import ControlRequest
from ..model.run_folder import RunFolder
from ..model.spec import NodeSpec, RunSpec

ANNOUNCE_LIMIT = 600.0
_QUOTED_BYTES = 300
_MAX_SOURCES = 5000


async def end_predecessors(folder: RunFolder, spec: RunSpec) -> float:
    """Stop this run's earlier keepers on this machine, and wait until their ranks are gone. Returns their last time."""
    names = tuple(folder_name(spec.id, generation, "") for generation in range(1, spec.generation))
    earlier = [RunFolder(path) for path in folder.path.parent.iterdir() if path.name.startswith(names)]
    for other in earlier:
        with contextlib.suppress(OSError):
            other.connect(1, ControlRequest("stop", superseded=True)).close()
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


async def announce(
    command: str,
    record: Record,
    node: NodeSpec,
    secrets: Mapping[str, str],
    folder: RunFolder,
    children: processes.Children,
) -> str | None:
    """Run `on_finish`. Returns what went wrong with it, if anything."""
    cause = causes.first_cause(record)
    why = f"{cause.node}: {cause.text}" if cause else "ranks lost a peer; `rankdeck explain` says more"
    result = {
        "RANKDECK_RUN": record.run,
        "RANKDECK_JOB": record.job,
        "RANKDECK_STATE": str(record.outcome),
        "RANKDECK_ATTEMPT": str(record.attempt),
        "RANKDECK_CAUSE": why.replace("\0", "") if record.outcome == "failed" else "",
        RUN_MARKER: f"{folder.path}/on_finish",
    }
    environment = process_environment(node.python, {**base_environment(node), **secrets, **result})
    loop = asyncio.get_running_loop()
    exited: asyncio.Future[int] = loop.create_future()
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    tail = bytearray()

    def keep_tail() -> None:
        with contextlib.suppress(BlockingIOError):
            tail[:] = (tail + os.read(reading, 1 << 20))[-_QUOTED_BYTES:]

    loop.add_reader(reading, keep_tail)
    try:
        streams = {"stdin": subprocess.DEVNULL, "stdout": writing, "stderr": writing}
        children.start(["sh", "-c", command], exited.set_result, cwd=node.workdir, env=environment, **streams)
        if not (await asyncio.wait([exited], timeout=ANNOUNCE_LIMIT))[0]:
            processes.kill_all(lambda: processes.marked(result[RUN_MARKER]), 5)
            return f"`on_finish` was ended after {ANNOUNCE_LIMIT:.0f} s"
        keep_tail()
    except OSError as error:
        return f"`on_finish` could not be started: {error}"
    finally:
        loop.remove_reader(reading)
        os.close(reading)
        os.close(writing)
    said = " ".join(tail.decode(errors="replace").split())
    return f"`on_finish` exited with status {exited.result()}: {said}" if exited.result() else None
