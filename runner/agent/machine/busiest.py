"""The processes that use most of the machine's CPU and memory, as `top` would list them."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ..base.environment import RUN_MARKER

_MOST = 30
_INTERVAL = 1.0


@dataclass(frozen=True)
class BusyProcess:
    """`cpu` is in percent of one thread. `run` and `rank` are set for a process of one of rankdeck's runs."""

    pid: int
    cpu: float
    memory: int
    user: str | None
    command: str | None
    run: str | None
    rank: int | None


def watch() -> Iterator[list[BusyProcess]]:
    """The busiest processes, once a second. Those of runs are always among them, and come first."""
    # psutil's first reading of a process only sets the baseline.
    _usage()
    time.sleep(_INTERVAL / 4)
    while True:
        found = [BusyProcess(pid, cpu, memory, *describe(pid)) for pid, cpu, memory in _usage()]
        found.sort(key=lambda item: (not item.run, item.rank is None, item.rank or 0, -item.cpu, -item.memory))
        yield found[: max(_MOST, sum(item.rank is not None for item in found))]
        time.sleep(_INTERVAL)


def _usage() -> list[tuple[int, float, int]]:
    import psutil

    readings = ((process.pid, process.info) for process in psutil.process_iter(["cpu_percent", "memory_info"]))
    # The kernel's threads have no memory.
    return [
        (pid, info["cpu_percent"] or 0, info["memory_info"].rss)
        for pid, info in readings
        if info["memory_info"] and info["memory_info"].rss
    ]


def describe(pid: int) -> tuple[str | None, str | None, str | None, int | None]:
    """The user, command, run and rank of a process, as far as this user may see them."""
    import psutil

    user = command = run = rank = None
    with contextlib.suppress(psutil.Error, OSError, ValueError):
        process = psutil.Process(pid)
        user, words = process.username(), process.cmdline()
        # Only the program and its script: arguments may hold anything, and this ends up in reports.
        scripts = [word for word in words[1:] if word.endswith(".py") and not word.endswith("/shim.py")]
        command = " ".join([process.name(), *scripts[:1]])
        environment = process.environ()
        if RUN_MARKER in environment:
            run = environment.get("RANKDECK_RUN")
            rank = int(environment.get("RANK", ""))
    return user, command, run, rank
