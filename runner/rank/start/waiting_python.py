"""The waiting Python: it does a script's leading imports once, and forks the launcher and ranks of each attempt.

It lives for as long as someone holds a connection to its socket. Each packet to a holder is its status. A packet
from one either asks it to linger, or has an environment and two descriptors with which to start a launcher.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import gc
import importlib
import io
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Iterator
from typing import NoReturn

from ...agent.model.orders import LARGEST_PACKET
from .. import preload
from . import attempt, shim
from .installed_packages import InstalledPackages
from .launcher import avoid_missing_compiler, import_torchrun
from .leading_imports import first_path_entry, leading_imports, needs_packages, project_modules
from .warm_imports import WarmImports, cuda_problem, has_own_start_up_code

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
    left: str = ""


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
    waiting.run_rank(command)


class _WaitingPython:
    def __init__(self, settings: _Settings) -> None:
        self._settings, self.launcher = settings, settings.launcher
        self._listener, *self._holders = (socket.socket(fileno=number) for number in settings.sockets)
        self._library, self._program, self._first_environment = sys.path[0], sys.orig_argv[:-1], dict(os.environ)
        self._inode = os.stat(settings.socket_path).st_ino
        self._imports = WarmImports()
        self._packages = InstalledPackages(settings.notes_folder, settings.socket_path)
        self._set_by_imports: dict[str, str] = {}
        self._forks_ranks, self._problem = False, ""

    def prepare(self) -> None:
        """Do the imports, and find out whether ranks can be forked from here."""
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
            if statement == settings.left or statement in notes:
                break
            with self._ending_if_abandoned():
                why = self._imports.run(statement, self._packages.trusted())
            if why:
                if not why.startswith("it raises"):
                    self._packages.note(statement, why)
                self._begin_again(left=statement)
        # Unless the script asks for it first, torchrun's torch would be there before the script has had its say.
        self._forks_ranks = (self.launcher != "torchrun" or "torch" in sys.modules) and not has_own_start_up_code()
        if self.launcher == "torchrun":
            # The launcher says what is wrong with torch.
            with contextlib.suppress(Exception), self._ending_if_abandoned():
                import_torchrun()
        self._imports.finish()
        gc.enable()
        self._packages.stamp()
        if self._forks_ranks and settings.has_gpu and (proof := f"CUDA after {self._imports.done}") not in notes:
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
                self._imports.own_descriptors.add(str(self._holders[-1].fileno()))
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
                self._begin_again()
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
        done, now = self._imports.done, leading_imports(command, os.getcwd()) or ()
        loaded = self._imports.looked_for | {name.partition(".")[0] for name in sys.modules}
        on_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        own = [entry for entry in on_path if entry != self._library and entry not in self._packages.folders]
        shadowing = loaded & set().union(*map(project_modules, [first_path_entry(command, os.getcwd()), *own]))
        fits = self._forks_ranks and _begins_with(now, done) and shadowing <= {"__main__"}
        return fits and not self._packages.have_changed()

    def run_rank(self, command: list[str]) -> None:
        """Make this fork what a fresh rank would be after the same imports, and run the script."""
        os.environ.update(self._set_by_imports)
        sys.argv[:], sys.orig_argv[:] = [shim.__file__, *command], attempt.fresh_argv(command)
        attempt.show_as(sys.orig_argv)
        self._imports.renew()
        # A folder on the path may have come with the sync.
        importlib.invalidate_caches()
        atexit.register(_unfreeze_for_open_files)
        shim.run_rank(self._imports.output)

    def _begin_again(self, left: str = "") -> NoReturn:
        """Start over in this process, which keeps its holders and its children."""
        self._imports.remove_temporary_folders()
        sockets = [self._listener, *self._holders]
        for each in sockets:
            each.set_inheritable(True)
        settings = dataclasses.replace(self._settings, sockets=[each.fileno() for each in sockets], left=left)
        os.execve(sys.executable, [*self._program, json.dumps(dataclasses.asdict(settings))], self._first_environment)

    def _end(self) -> NoReturn:
        self._imports.remove_temporary_folders()
        with contextlib.suppress(OSError):
            if os.stat(self._settings.socket_path).st_ino == self._inode:
                os.unlink(self._settings.socket_path)
        os._exit(0)


def _begins_with(statements: tuple[str, ...], done: list[str]) -> bool:
    """The standard library's modules may come and go."""
    now, before = ([text for text in each if needs_packages([text])] for each in (statements, done))
    return now[: len(before)] == before


def _unfreeze_for_open_files() -> None:
    """The imports' objects stay frozen, which halves the time to exit. But a file that one holds must be closed."""
    if any(type(each) in (io.BufferedWriter, io.BufferedRandom) and not each.closed for each in gc.get_objects()):
        gc.unfreeze()


def _has_a_packet(holder: socket.socket) -> bool:
    """False where the holder has hung up."""
    while True:
        # One that left a status unread shows as reset once, ahead of its last packets.
        with contextlib.suppress(ConnectionResetError):
            return bool(holder.recv(1, socket.MSG_PEEK))
