"""Starting, finding and ending the processes of a run.

psutil remembers when a process started and checks that before each signal, so a reused pid is never hit.
"""

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

from .environment import RUN_MARKER

T = TypeVar("T")
_PR_SET_CHILD_SUBREAPER = 36
# For a process that ends while it is read, psutil may let the system's own error through.
_UNREADABLE = (psutil.Error, OSError)


def adopt_orphans() -> None:
    """Become the parent of every orphan below this process, even of one that has left its session."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start `work` as a task. If it fails, the loop's exception handler hears of it at once."""

    def ended(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            # Not the error itself: the handler takes an OSError for the loss of one connection.
            raise RuntimeError(f"a task of the keeper failed: {error!r}") from error

    task = asyncio.create_task(work)
    task.add_done_callback(ended)
    return task


def exit_on_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A loop's exception handler. A process that has lost a task cannot be trusted, so it ends at once."""
    error = context.get("exception")
    if error and not isinstance(error, OSError):
        traceback.print_exception(error)
        os._exit(1)


class Children:
    """Starts children and reaps them, adopted ones too."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[subprocess.Popen[bytes], Callable[[int], None]]] = {}
        self._threads = 0
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    async def in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        """Run `work`, which starts programs and waits for them, without holding up the heartbeats."""
        self._threads += 1
        try:
            return await asyncio.to_thread(work, *arguments)
        finally:
            self._threads -= 1
            self._reap()

    def start(self, argv: Sequence[str], exited: Callable[[int], None], **options: Any) -> subprocess.Popen[bytes]:
        child = subprocess.Popen(argv, start_new_session=True, **options)
        self._watched[child.pid] = child, exited
        return child

    def _reap(self) -> None:
        # A thread's own children are left to it: one that is reaped here would seem to have succeeded.
        for pid in list(self._watched) if self._threads else [-1]:
            with contextlib.suppress(ChildProcessError):
                while (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    if watched := self._watched.pop(ended[0], None):
                        child, exited = watched
                        child.returncode = os.waitstatus_to_exitcode(ended[1])
                        exited(child.returncode)


def find(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except (*_UNREADABLE, ValueError, OverflowError):
        return None


def everyone() -> Iterable[psutil.Process]:
    """All processes. Unlike `psutil.process_iter`, it remembers none from the last call, as pids are reused."""
    return filter(None, map(find, psutil.pids()))


def status(process: psutil.Process) -> str:
    """The process's status in psutil's words. A process that is gone counts as a zombie."""
    with contextlib.suppress(*_UNREADABLE):
        if process.is_running():
            return str(process.status())
    return psutil.STATUS_ZOMBIE


def is_alive(process: psutil.Process) -> bool:
    if status(process) != psutil.STATUS_ZOMBIE:
        return True
    # The main thread is a zombie while the others still hold the sockets and the GPU.
    with contextlib.suppress(*_UNREADABLE):
        return process.is_running() and process.num_threads() > 1
    return False


def below(root: psutil.Process) -> list[psutil.Process]:
    try:
        found = root.children(recursive=True)
    except (psutil.AccessDenied, OSError):
        found = _readable_below(root)
    except psutil.Error:
        return []
    return list(filter(is_alive, found))


def _readable_below(root: psutil.Process) -> list[psutil.Process]:
    """Descendants, found by hand: psutil gives up at the first process that it may not read, as under `hidepid=1`."""
    children: dict[int, list[psutil.Process]] = {}
    for process in everyone():
        with contextlib.suppress(*_UNREADABLE):
            children.setdefault(process.ppid(), []).append(process)
    family = [root]
    for member in family:
        family += children.pop(member.pid, [])
    return family[1:]


def marked(marker: str) -> list[psutil.Process]:
    """This user's processes that carry a keeper's marker in their environment."""
    found = []
    for process in everyone():
        with contextlib.suppress(*_UNREADABLE):
            if process.uids().real == os.getuid() and process.environ().get(RUN_MARKER) == marker:
                found.append(process)
    return found


def family_of(marker: str) -> list[psutil.Process]:
    """The processes that carry `marker` and their descendants, which may no longer carry it."""
    found = {process.pid: process for process in marked(marker)}
    for process in list(found.values()):
        with contextlib.suppress(*_UNREADABLE):
            if process.ppid() not in found:
                found |= {child.pid: child for child in below(process)}
    return list(found.values())


def find_contained(pid: int, marker: str) -> psutil.Process | None:
    """The marked process that goes by `pid` inside its container."""
    for process in marked(marker):
        with contextlib.suppress(OSError):
            if re.search(rf"^NSpid:\t.*\t{pid}$", Path(f"/proc/{process.pid}/status").read_text(), re.MULTILINE):
                return process
    return None


def files_open_for_writing(process: psutil.Process) -> set[str]:
    # psutil raises KeyError for an access mode that it does not know.
    with contextlib.suppress(*_UNREADABLE, KeyError):
        return {file.path for file in process.open_files() if file.mode != "r"}
    return set()


def handles(process: psutil.Process, number: int) -> bool:
    with contextlib.suppress(OSError):
        caught = re.search(r"^SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text(), re.MULTILINE)
        return bool(caught and number and int(caught[1], 16) >> (number - 1) & 1)
    return False


def send(processes: Iterable[psutil.Process], *signals: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(*_UNREADABLE):
            for number in signals:
                process.send_signal(number)


def kill_all(search: Callable[[], list[psutil.Process]], timeout: float) -> None:
    """Kill until `search` finds nothing, as a process may fork just before it dies."""
    deadline = time.monotonic() + timeout
    while (found := search()) and time.monotonic() < deadline:
        send(found, signal.SIGKILL)
        time.sleep(0.02)


def signal_name(exit_code: int) -> str:
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"
