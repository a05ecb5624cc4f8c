"""One rank as its keeper sees it: its output, what its shim says, and whether it moves."""

import asyncio
import contextlib
import dataclasses
import os
import re
import signal
from pathlib import Path
from typing import Any

import psutil

from ..base import codec, processes
from ..base.clock import uptime
from ..model import logfile
from ..model.record import IncidentKind, Rank, RankPhase
from ..shared import script
from .activity import Activity, out_of_memory_kills
from .context import Failure, KeeperContext
from .losses import LossWatch
from .meeting import FAULTS, Meeting
from .output import LineSplitter
from .pipes import EventPipe, Pipe
from .stalls import Pulse

MAX_DETAIL = 8000
_FROZEN_AFTER = 1.5
_MEASURE_EVERY = 2.0
_LINES_FOR_LOSSES = 100
_STACK_TIMEOUT = 3.0
_STORED_EVENTS = ("times", "progress")
"""The events of `rank/reports.py`, which only the operator reads."""
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_OUR_FRAME = re.compile(r"rankdeck/runner/rank/|runpy")


@dataclasses.dataclass(frozen=True)
class RankEvent:
    """Everything that `runner.rank` and the trainer may say; `event` tells which fields are set."""

    event: str
    at: float | None = None
    pid: int = 0
    thread: int = 0
    code: int = 0
    message: str = ""
    traceback: str = ""
    active: bool = False
    signal: int = 0
    collectives: int | None = None
    waiting: bool = False
    spins: bool = False
    place: str = ""
    rank: int = 0
    size: int = 0


class RankWatch:
    """Where the job's command is a program, `process` is that until a Python below it says that it is the rank."""

    def __init__(self, context: KeeperContext, local_rank: int, rank: int, store_port: int, meeting: Meeting) -> None:
        self.state = Rank(rank)
        self.followers: list[RankWatch] = []
        """The node's other ranks, if this rank's program starts them too."""
        self._meeting = meeting
        self._program: psutil.Process | None = None
        self._program_name = ""
        self.process: psutil.Process | None = None
        self.frozen_since: float | None = None
        self.script: script.Script | None = None
        self.losses = LossWatch(context)
        self._context, self._store_port, pipes = context, store_port, context.folder.pipes
        self._pulse = Pulse(rank, context.node, place="not yet started by its launcher")
        self._lines, self._stack = LineSplitter(), bytearray()
        self._breakpoints = Breakpoints(pipes, local_rank)
        self._activity: Activity | None = None
        self._measuring: asyncio.Task[None] | None = None
        self._moved = self._computed = self._measured = uptime()
        self._saving = self._reported = False
        self._stack_signal = 0
        self._told_at: float | None = None
        self._memory_kills = [out_of_memory_kills()] * 2
        self._output = Pipe(pipes / f"{local_rank}.out", self._printed)
        self._output.enlarge()
        # The output is closed last: an event may ask for the rank's last words.
        self._pipes = [
            EventPipe(pipes / f"{local_rank}.events", self._hear),
            Pipe(pipes / f"{local_rank}.stack", self._stack.extend),
            self._output,
        ]

    def restore_pipes(self) -> None:
        for pipe in self._pipes:
            pipe.restore()

    def hear_events(self) -> None:
        self._pipes[0].drain()

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        self._context.log.add(self.state.rank, self._lines.close())
        self.state = dataclasses.replace(self.state, phase="exited", breakpoint="")

    @property
    def running(self) -> bool:
        return bool(self.process and self.state.phase != "exited" and processes.is_alive(self.process))

    def pulse(self) -> Pulse:
        now, frozen, exited = uptime(), self.state.phase == "frozen", self.state.phase == "exited"
        still, idle = round(now - self._moved, 1), round(now - self._computed, 1)
        return dataclasses.replace(self._pulse, still=still, idle=idle, frozen=frozen, exited=exited)

    def reset_stillness(self) -> None:
        self._moved = uptime()

    def check(self) -> None:
        """Look at the process, and log its unfinished line. Call it a few times a second."""
        self._context.log.add(self.state.rank, self._lines.unfinished())
        now = uptime()
        if not self.process or not self._activity or self.state.phase == "exited":
            return
        if self._program and not processes.is_alive(self.process):
            self._watch_program(self._program)
        self._check_meeting()
        if processes.status(self.process) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            self.frozen_since = self.frozen_since or now
        else:
            self.frozen_since = None
        frozen = self.frozen_since and now - self.frozen_since > _FROZEN_AFTER
        phase: RankPhase = "frozen" if frozen else "saving" if self._saving else "running"
        place = self._breakpoints.place()
        if (phase, place) != (self.state.phase, self.state.breakpoint):
            self.state = dataclasses.replace(self.state, phase=phase, breakpoint=place)
        # A run stalls only when all its ranks are still, so this also excuses the peers that wait for it.
        if place or (self.script and self.script.is_waiting):
            self._moved = now
        if now - self._measured > _MEASURE_EVERY:
            self._measured = now
            self._memory_kills = [self._memory_kills[1], out_of_memory_kills()]
            # A rank that visibly moves need not be measured.
            if now - self._moved > _MEASURE_EVERY and (not self._measuring or self._measuring.done()):
                self._measuring = processes.background(self._measure(self._activity, now))

    async def _measure(self, activity: Activity, now: float) -> None:
        computed, transferred = await self._context.children.in_thread(activity.read, now)
        if computed:
            self._computed = now
        if transferred:
            self._moved = max(self._moved, now)

    async def stack(self) -> str:
        if not self.process or not self.running:
            return "(not running)"
        if self.frozen_since:
            return f"(stopped by a signal; last seen at {self._pulse.place or 'an unknown place'})"
        # After an exec, or late in its shutdown, the signal would kill it.
        if not processes.handles(self.process, self._stack_signal):
            return "(not, or no longer, a Python script)"
        self._stack.clear()
        with contextlib.suppress(psutil.Error):
            self.process.send_signal(self._stack_signal)
        deadline, size = uptime() + _STACK_TIMEOUT, 0
        while uptime() < deadline and (not size or size < len(self._stack)):
            size = len(self._stack)
            await asyncio.sleep(0.1)
        # faulthandler prints the main thread last, innermost call first.
        frames = _FRAME.findall(self._stack.decode(errors="replace").rpartition("most recent call first")[2])
        lines = [f"{_short(path)}:{line} in {name}" for path, line, name in frames if not _OUR_FRAME.search(path)]
        return "\n".join(reversed(lines)) or "(it did not answer)"

    def _printed(self, data: bytes) -> None:
        self._moved = uptime()
        self._context.log.add(self.state.rank, lines := self._lines.feed(data))
        self.losses.read(b"\n".join(text for _, text in lines[-_LINES_FOR_LOSSES:]))

    def _hear(self, message: dict[str, Any]) -> None:
        if message.get("event") in _STORED_EVENTS:
            self._store(message)
            return
        if message.get("event") == "steps":
            self._meeting.stepped(uptime())
        if message.get("event") in script.EVENTS:
            self._moved = uptime()
            if self.script:
                self.script.hear(self.state.rank, message)
            return
        event: RankEvent = codec.decode(RankEvent, message)
        self._moved, self._told_at = uptime(), event.at
        if event.event == "pulse":
            self._pulse = dataclasses.replace(
                self._pulse,
                collectives=event.collectives,
                waiting=event.waiting,
                spins=event.spins,
                place=event.place[:200],
            )
            return
        if event.event == "hello":
            self._watch(self._find(event.pid), event.signal, place="")
        elif event.event == "program":
            self._program_name = event.message
            for rank in (self, *self.followers):
                rank._watch_program(self._find(event.pid))
        elif event.event == "joined":
            self._meeting.joined(event.place, event.size, event.rank)
        elif event.event == "breakpoint":
            self._breakpoints.hear(event.thread, self._find(event.pid) if event.place else None, event.place[:200])
        elif event.event == "saving":
            self._saving = event.active
            if not event.active:
                self._context.saved()
            self.check()
        elif event.event == "exception":
            self._fail("exception", f"raised {event.message}", event.traceback)
        elif event.event == "error":
            self._fail("exception", f"gave up: {event.message}", event.message)
        elif event.event == "leaving":
            self._fail("exit", f"exited with status {event.code}", event.message or self._last_words())
        elif event.event == "exit":
            self._exited(event.code)
        self._context.changed()

    def _store(self, message: dict[str, Any]) -> None:
        message.pop("at", None)
        if len(line := codec.dumps(message)) <= logfile.MAX_LINE:
            self._context.events.add(self.state.rank, [(logfile.EVENT, line)])

    def _watch_program(self, program: psutil.Process | None) -> None:
        self._program = program
        self._watch(program, 0, place="in the job's program, outside any Python rank")

    def _watch(self, process: psutil.Process | None, stack_signal: int, place: str) -> None:
        self._pulse = Pulse(self.state.rank, self._context.node, place=place)
        self.process, self._stack_signal = process or self._program, stack_signal if process else 0
        if self.process:
            self._activity = Activity(self.process, self._store_port, uptime())
            self.state = dataclasses.replace(self.state, phase="running", pid=self.process.pid)

    def _find(self, pid: int) -> psutil.Process | None:
        marker = str(self._context.folder.path)
        return processes.find_contained(pid, marker) if self._context.contained else processes.find(pid)

    def _exited(self, code: int) -> None:
        ended = self._context.clock.now()
        for rank in self.followers:
            rank.hear_events()
        for rank in (self, *self.followers):
            if self.script:
                self.script.exited(rank.state.rank, code)
            rank.state = dataclasses.replace(rank.state, phase="exited", exit_code=code, ended=ended, breakpoint="")
            if not code:
                self._meeting.succeeded(rank.state.rank)
        self._check_meeting()
        before, after = self._memory_kills[0], out_of_memory_kills()
        if code == -signal.SIGKILL and before is not None and after != before:
            self._fail(
                "out-of-memory", "was killed by the kernel: the node ran out of RAM", "oom_kill rose in /proc/vmstat"
            )
        elif code < 0:
            cleared = ", and not for lack of memory" if code == -signal.SIGKILL and after is not None else ""
            self._fail("signal", f"was killed by {processes.signal_name(code)}{cleared}", self._last_words())
        elif code:
            self._fail("exit", f"exited with status {code}", self._last_words())

    def _check_meeting(self) -> None:
        if not self._reported and (fault := self._meeting.fault(uptime())):
            self._reported = True
            self._context.failed(Failure(fault, f"the ranks on {self._context.node} {FAULTS[fault]}"))

    def _last_words(self) -> str:
        self._output.drain()
        return b"\n".join(self._lines.recent).decode(errors="replace")

    def _fail(self, kind: IncidentKind, what: str, detail: str) -> None:
        if not self._reported:
            self._reported = True
            # Only a rank tells of an exception. How a process ended is known only of the program.
            who = self._program_name if self._program_name and kind != "exception" else f"rank {self.state.rank}"
            summary = f"{who} {what.strip()}".partition("\n")[0][:500]
            self._context.failed(Failure(kind, summary, detail[-MAX_DETAIL:], self.state.rank, self._told_at))

    def terminate(self) -> None:
        """Send SIGTERM.

        A script gets it without its children: were its loader workers to die first, it could not save.
        """
        if self.process and self.running:
            family = processes.below(self.process) if self.process is self._program else []
            processes.send([self.process, *family], signal.SIGTERM, signal.SIGCONT)
        # What the program does after the rank has ended is not waited for.
        self._program = None
        self._breakpoints.release()


def _short(path: str) -> str:
    """`path` without the folders that differ from node to node."""
    inside = re.split(r"(?:site|dist)-packages/|/lib/python3[\d.]*/|/ranks/", path)
    return inside[-1] if len(inside) > 1 else os.path.basename(path)


class Breakpoints:
    def __init__(self, pipes: Path, local_rank: int) -> None:
        self._waiting: dict[int, tuple[psutil.Process, str]] = {}
        self._ending = pipes / f"{local_rank}.ending"
        self._ending.unlink(missing_ok=True)

    def hear(self, thread: int, process: psutil.Process | None, place: str) -> None:
        """`thread` waits at `place`, or with no `process` has gone on."""
        if process:
            self._waiting[thread] = process, place
        else:
            self._waiting.pop(thread, None)

    def place(self) -> str:
        """Where the first of them waits. Empty if none does."""
        return next((place for process, place in self._waiting.values() if processes.is_alive(process)), "")

    def release(self) -> None:
        """Have them all go on, and stop at no later breakpoint."""
        with contextlib.suppress(OSError):
            self._ending.touch()
