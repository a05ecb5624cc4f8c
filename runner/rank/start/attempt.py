"""One attempt on one node: the parent of the launcher and of every rank. It tells the keeper how each of them ended.

The launcher starts only a stand-in for each rank, which sends its command and environment here. There are two reasons.
Ranks cannot be forked from torchrun, which starts CUDA. And the launcher must not learn that a rank has ended: torchrun
would kill the others after 30 s or wait 300 s at its exit barrier, and mpirun would end the job at once. The keeper
owns those deadlines.

This process is forked from the waiting Python if there is one, and is else started by the keeper.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import marshal
import os
import select
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ...agent.model.orders import HASH_SEED
from .. import preload
from ..events import pipe_path, tell
from . import own_code
from .launcher import launch

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_MM, _PR_SET_MM_MAP = 1, 36, 35, 14
_MEMORY_MAP = struct.Struct("=11QQII")
_OWN_EXECUTABLE = 0xFFFFFFFF


class _Rank(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    folder: str


def main() -> None:
    """Run an attempt without a waiting Python. The one argument names the launcher."""
    preload.load()
    start_fresh(run(sys.argv[1]))


def run(launcher: str) -> list[str]:
    """Supervise the attempt until none of its processes is left, and then exit.

    It returns only in the child that is to become a rank, with that rank's command. The child then has the rank's
    environment and working folder.
    """
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    show_as([sys.executable, "rankdeck-attempt"])
    # The keeper sends SIGTERM to all that is left, and this process must outlast that.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    address = f"rankdeck-ranks-{os.urandom(8).hex()}"
    with socket.create_server(f"\0{address}", family=socket.AF_UNIX, backlog=128) as listener:
        if not (launcher_pid := os.fork()):
            listener.close()
            # It holds the keeper's line too, whose end is how the keeper learns that this process was killed.
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            _launch(launcher, address)
        command, environment, folder = _supervise(listener, launcher_pid)
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    own_code.note_folder()
    return command


def fresh_argv(command: Sequence[str]) -> list[str]:
    return [sys.executable, "-u", "-m", f"{__package__}.shim", *command]


def start_fresh(command: Sequence[str]) -> NoReturn:
    """Replace this process with a new Python that runs the rank's command."""
    os.execv(sys.executable, fresh_argv(command))


def _launch(launcher: str, address: str) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    show_as([sys.executable, "rankdeck-launcher", launcher])
    try:
        launch(launcher, address)
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            os._exit(leaving.code)
        print(leaving, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _supervise(listener: socket.socket, launcher: int) -> _Rank:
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
                ranks[rank] = pipe_path(f"{asked.environment['LOCAL_RANK']}.events")


def _accept(listener: socket.socket) -> _Rank | None:
    with contextlib.suppress(OSError, EOFError), listener.accept()[0] as caller, caller.makefile("rb") as request:
        # Any user can connect to an abstract socket.
        credentials = memoryview(caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("I")
        if credentials[1] == os.getuid():
            return _describe_rank(*marshal.loads(request.read()))
    return None


def _describe_rank(command: list[str], environment: dict[str, str]) -> _Rank:
    """Complete what a stand-in has sent. The keeper's settings win over the variables that the launcher set."""
    settings = json.loads(environment.pop("RANKDECK_SETTINGS"))
    environment |= settings["env"]
    environment.setdefault("PYTHONHASHSEED", HASH_SEED)
    if "LOCAL_RANK" not in environment:
        environment["RANK"] = environment["OMPI_COMM_WORLD_RANK"]
        environment["LOCAL_RANK"] = str(int(environment["RANK"]) - settings["first_rank"])
    return _Rank(command, environment, settings["workdir"])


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


def show_as(argv: Sequence[str]) -> bool:
    """Show `argv` and the present environment in /proc, for `ps` and the keeper. False if the kernel refuses."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    words = b"".join(os.fsencode(word) + b"\0" for word in argv)
    text = words + b"".join(b"%b=%b\0" % variable for variable in os.environb.items())
    # Never freed: the kernel reads it for as long as the process lives.
    start = libc.malloc(len(text))
    ctypes.memmove(start, text, len(text))
    with open("/proc/self/stat", "rb") as stat:
        fields = [b"", b"", b"", *stat.read().rpartition(b")")[2].split()]
    code, data, heap, stack = fields[26:28], fields[45:47], fields[47], fields[28]
    areas = [start, start + len(words), start + len(words), start + len(text)]
    prctl, sbrk, zero = libc.prctl, libc.sbrk, ctypes.c_ulong(0)
    layout = _MEMORY_MAP.pack(*map(int, [*code, *data, heap]), sbrk(zero), int(stack), *areas, 0, 0, _OWN_EXECUTABLE)
    return not prctl(_PR_SET_MM, ctypes.c_ulong(_PR_SET_MM_MAP), layout, ctypes.c_ulong(len(layout)), zero)
