"""The waiting Python: it does a script's leading imports once, and forks the launcher and ranks of each attempt.

It lives for as long as someone holds a connection to its socket. Each packet to a holder is its status. A packet
from one either asks it to linger, or has an environment and two descriptors with which to start a launcher.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import json
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import NoReturn

from ...agent.model.orders import LARGEST_PACKET
from .. import preload
from . import attempt, forked_rank, shim
from .cuda_trial import cuda_problem
from .installed_packages import InstalledPackages
from .launcher import avoid_missing_compiler, import_torchrun
from .leading_imports import first_path_entry, leading_imports, needs_packages, project_modules
from .warm_imports import WarmImports

_LOOK_INTERVAL = 0.25


@dataclasses.dataclass
class _Settings:
    """`sockets` are the listener's descriptor, then the holders'. `left` is an import that spoilt the last try."""

    launcher: str
    command: list[str]
    imports: list[str] | None
    has_gpu: bool
    socket_path: str
    notes_folder: str
    sockets: list[int]
    left: dict[str, str] = dataclasses.field(default_factory=dict)


def main() -> None:
    """Returns only in a rank, once its script has ended."""
    preload.load()
    # Without a title, the keeper could not find what is forked from here. It then starts a fresh launcher.
    if not attempt.show_as([sys.executable, "rankdeck-waiting-python"]):
        return
    waiting = _WaitingPython(_Settings(**json.loads(sys.argv[1])))
    waiting.prepare()
    waiting.serve()
    command = attempt.run(waiting.launcher)
    if not waiting.can_fork(command):
        attempt.start_fresh(command)
    forked_rank.run(command, waiting.imports.output, [folder.name for folder in waiting.temporary_folders])


class _WaitingPython:
    def __init__(self, settings: _Settings) -> None:
        self._settings, self.launcher = settings, settings.launcher
        self._listener, *self._holders = (socket.socket(fileno=number) for number in settings.sockets)
        self._library, self._program, self._first_environment = sys.path[0], sys.orig_argv[:-1], dict(os.environ)
        self._inode = os.stat(settings.socket_path).st_ino
        self.imports = WarmImports(self._library)
        self.temporary_folders: list[tempfile.TemporaryDirectory[str]] = []
        self._packages = InstalledPackages(settings.notes_folder, settings.socket_path)
        self._set_by_imports: dict[str, str] = {}
        self._forks_ranks, self._problem = False, ""

    def prepare(self) -> None:
        settings = self._settings
        for each in (self._listener, *self._holders):
            each.set_inheritable(False)
        # Nothing may be found here: the script's own folder takes this place in each rank.
        sys.path[0], sys.argv[:] = os.devnull, settings.command[:1]
        avoid_missing_compiler()
        shim.make_main()
        # Collecting garbage all through the imports finds none, and takes a good part of their time.
        gc.disable()
        wanted = settings.imports if settings.imports is not None else leading_imports(settings.command, os.getcwd())
        notes = self._packages.notes
        for statement in wanted or ():
            if statement in settings.left or statement in notes:
                break
            with self._ending_if_abandoned():
                why = self.imports.attempt(statement)
            if why:
                if not why.startswith("it raises"):
                    self._packages.note(statement, why)
                if self.imports.is_spoilt:
                    self._begin_again({statement: why})
                break
        # Else torchrun's torch would be there before the script has had its say.
        self._forks_ranks = self.launcher != "torchrun" or "torch" in sys.modules
        if self.launcher == "torchrun":
            # The launcher says what is wrong with torch.
            with contextlib.suppress(Exception), self._ending_if_abandoned():
                import_torchrun()
        gc.unfreeze()
        self.temporary_folders = [each for each in gc.get_objects() if type(each) is tempfile.TemporaryDirectory]
        gc.freeze()
        gc.enable()
        self._packages.stamp()
        if self._forks_ranks and settings.has_gpu and (proof := f"CUDA after {self.imports.done}") not in notes:
            self._problem = cuda_problem()
            self._forks_ranks = not self._problem
            if self._forks_ranks:
                self._packages.note(proof, "it starts")

    @contextlib.contextmanager
    def _ending_if_abandoned(self) -> Iterator[None]:
        """An import may take long, or hang. A timer looks for holders meanwhile, as a thread would spoil the fork."""

        is_looking = False

        def look(*_: object) -> None:
            nonlocal is_looking
            # The next tick can interrupt this handler, and would take the connection that it is about to accept.
            if is_looking:
                return
            is_looking = True
            while select.select([self._listener], [], [], 0)[0]:
                self._holders.append(self._listener.accept()[0])
                self.imports.own_descriptors.add(str(self._holders[-1].fileno()))
            hangups = select.poll()
            for holder in self._holders:
                hangups.register(holder, select.POLLRDHUP)
            if len(hangups.poll(0)) == len(self._holders):
                self._end()
            is_looking = False

        before = signal.signal(signal.SIGALRM, look)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, _LOOK_INTERVAL, _LOOK_INTERVAL)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            if signal.getsignal(signal.SIGALRM) is look:
                signal.signal(signal.SIGALRM, before)

    def serve(self) -> None:
        """Returns only in a child, with a keeper's environment, orders and output in place."""
        newcomers, linger = list(self._holders), 0.0
        while True:
            for holder in newcomers:
                with contextlib.suppress(OSError):
                    holder.send(json.dumps({"forks_ranks": self._forks_ranks, "problem": self._problem}).encode())
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            ready = select.select([self._listener, *self._holders], [], [], 5 if self._holders else linger)[0]
            if not ready and not self._holders:
                self._end()
            newcomers = [self._listener.accept()[0]] if self._listener in ready else []
            self._holders += newcomers
            asking = [holder for holder in ready if holder is not self._listener and _has_a_packet(holder)]
            if (newcomers or asking) and self._packages.have_changed():
                self._begin_again({})
            for holder in set(ready) - {self._listener, *asking}:
                self._holders.remove(holder)
                holder.close()
            for holder in asking:
                packet, descriptors, _, _ = socket.recv_fds(holder, LARGEST_PACKET, 2)
                request = json.loads(packet)
                linger = request.get("linger", 0)
                if descriptors and not os.fork():
                    self._become_attempt(request["environment"], *descriptors)
                    return
                for descriptor in descriptors:
                    os.close(descriptor)

    def _become_attempt(self, environment: dict[str, str], orders: int, output: int) -> None:
        os.setsid()
        for each in (self._listener, *self._holders):
            each.close()
        for descriptor, streams in ((orders, [0]), (output, [1, 2])):
            for stream in streams:
                os.dup2(descriptor, stream)
            os.close(descriptor)
        first = self._first_environment
        self._set_by_imports = {name: value for name, value in os.environ.items() if first.get(name) != value}
        os.environ.clear()
        os.environ.update(environment)

    def can_fork(self, command: list[str]) -> bool:
        """Whether a forked rank would be what a fresh one is, for the script as it is now. Call it in its folder."""
        done, now = self.imports.done, leading_imports(command, os.getcwd()) or ()
        loaded = self.imports.looked_for | {name.partition(".")[0] for name in sys.modules}
        on_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        own = [entry for entry in on_path if entry != self._library and entry not in self._packages.folders]
        shadowing = loaded & set().union(*map(project_modules, [first_path_entry(command, os.getcwd()), *own]))
        if (
            not self._forks_ranks
            or not _begins_with(now, done)
            or shadowing - {"__main__"}
            or self._packages.have_changed()
        ):
            return False
        os.environ.update(self._set_by_imports)
        return True

    def _begin_again(self, left: dict[str, str]) -> NoReturn:
        """Start over in this process, which keeps its holders and its children."""
        sockets = [self._listener, *self._holders]
        for each in sockets:
            each.set_inheritable(True)
        settings = dataclasses.replace(self._settings, sockets=[each.fileno() for each in sockets], left=left)
        os.execve(sys.executable, [*self._program, json.dumps(dataclasses.asdict(settings))], self._first_environment)

    def _end(self) -> NoReturn:
        for folder in self.temporary_folders:
            shutil.rmtree(folder.name, ignore_errors=True)
        with contextlib.suppress(OSError):
            if os.stat(self._settings.socket_path).st_ino == self._inode:
                os.unlink(self._settings.socket_path)
        os._exit(0)


def _begins_with(statements: tuple[str, ...], done: list[str]) -> bool:
    """The standard library's modules may come and go."""
    now, before = ([text for text in each if needs_packages([text])] for each in (statements, done))
    return now[: len(before)] == before


def _has_a_packet(holder: socket.socket) -> bool:
    """False where the holder has hung up."""
    while True:
        # One that left a status unread shows as reset once, ahead of its last packets.
        with contextlib.suppress(ConnectionResetError):
            return bool(holder.recv(1, socket.MSG_PEEK))
