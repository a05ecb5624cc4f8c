"""One attempt, forked from the waiting Python: it forks the launcher, then each rank that the launcher asks for.

Ranks cannot be forked from torchrun, which starts CUDA. So torchrun starts `stand_in.py` for each, and that sends its
environment here. This process tells the keeper how each rank ended, and stays until nothing is left below it.
"""

from __future__ import annotations

import contextlib
import ctypes
import marshal
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from ..events import pipe_path, tell
from .launcher import launch
from .process_title import show_as

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def run(launcher: str, can_fork: Callable[[list[str]], bool]) -> tuple[list[str], dict[str, str]]:
    """Returns only in a rank, with its command and environment."""
    prctl = ctypes.CDLL(None).prctl
    os.setsid()
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    show_as([sys.executable, "rankdeck-attempt"])
    # The keeper sends SIGTERM to all that is left, and this process must outlast that.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    address = f"\0rankdeck-ranks-{os.urandom(8).hex()}"
    with socket.create_server(address, family=socket.AF_UNIX, backlog=128) as listener:
        if not (launcher_pid := os.fork()):
            listener.close()
            # It holds the keeper's line too, whose end is how the keeper learns that this process was killed.
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            _launch(launcher, lambda command: address[1:] if can_fork(command) else None)
        asked = _supervise(listener, launcher_pid)
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.setsid()
    return asked


def _launch(launcher: str, fork_address: Callable[[list[str]], str | None]) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    show_as([sys.executable, "rankdeck-launcher", launcher])
    try:
        launch(launcher, fork_address)
    except SystemExit as leaving:
        print(leaving, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _supervise(listener: socket.socket, launcher: int) -> tuple[list[str], dict[str, str]]:
    ranks: dict[int, str] = {}
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    wakeup = signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    with woken, waker:
        while True:
            _reap(ranks, launcher)
            ready = select.select([listener, woken], [], [])[0]
            if woken in ready:
                woken.recv(4096)
            if listener in ready and (asked := _accept(listener)):
                if not (rank := os.fork()):
                    signal.set_wakeup_fd(wakeup)
                    signal.signal(signal.SIGCHLD, handler)
                    return asked
                ranks[rank] = pipe_path(f"{asked[1]['LOCAL_RANK']}.events")


def _accept(listener: socket.socket) -> tuple[list[str], dict[str, str]] | None:
    with contextlib.suppress(OSError, EOFError), listener.accept()[0] as caller, caller.makefile("rb") as request:
        # Any user can connect to an abstract socket.
        credentials = memoryview(caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("I")
        if credentials[1] == os.getuid():
            command, environment = marshal.loads(request.read())
            return command, environment
    return None


def _reap(ranks: dict[int, str], launcher: int) -> None:
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
            if pid in ranks:
                tell(ranks.pop(pid), "exit", code=code)
            elif pid == launcher:
                tell(pipe_path("launcher.events"), "exit", code=code)
                for rank in ranks:
                    os.kill(rank, signal.SIGKILL)
                ranks.clear()
    except ChildProcessError:
        os._exit(0)
