"""What `breakpoint()` does in a rank: pdb, with a Unix socket beside the rank's pipes in place of a terminal.

PYTHONBREAKPOINT names `set_trace`, so a script that never stops does not import this. Each packet to the operator is
a word, a space and some text (see `agent/runs/debug.py`). Each packet from the operator is a line.
"""

from __future__ import annotations

import contextlib
import io
import os
import pdb
import select
import socket
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, TextIO, cast

from ..events import tell

_MAX_PACKET = 1 << 16
_POLL_MS = 250
_EVENTS = os.environ["RANKDECK_EVENTS"]
_STEM = _EVENTS.removesuffix(".events")


def set_trace(*, header: str = "", **options: Any) -> None:
    if not _attempt_is_ending():
        # The id is the kernel's, so a forked loader worker does not take its parent's console for its own.
        thread = threading.get_native_id()
        console = _consoles.setdefault(thread, _Console(thread))
        _Debugger(console, header).set_trace(sys._getframe(1), **options)


def _attempt_is_ending() -> bool:
    return os.path.exists(f"{_STEM}.ending")


class _Console(io.TextIOBase):
    """One thread's line to the operator. Reading waits for one to connect, and gives end-of-file when it leaves."""

    def __init__(self, thread: int) -> None:
        self._thread, self._path = thread, f"{_STEM}.{thread}.prompt"
        self._listener: socket.socket | None = None
        self._operator: socket.socket | None = None
        self._greeting = ""

    @contextlib.contextmanager
    def waiting(self, place: str, greeting: str) -> Iterator[None]:
        """Be open to operators, and known to the keeper as waiting at `place`."""
        self._greeting = greeting
        self._listen()
        tell(_EVENTS, "breakpoint", pid=os.getpid(), thread=self._thread, place=place)
        try:
            yield
        finally:
            tell(_EVENTS, "breakpoint", pid=os.getpid(), thread=self._thread)
            self._stop_listening()

    def _listen(self) -> None:
        self._stop_listening()
        folder, name = os.path.split(self._path)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # Through a descriptor, as a socket's path may have only 107 bytes.
        descriptor = os.open(folder, os.O_PATH)
        try:
            self._listener.bind(f"/proc/self/fd/{descriptor}/{name}")
        finally:
            os.close(descriptor)
        self._listener.listen()

    def _stop_listening(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        if self._listener:
            self._listener.close()

    def write(self, text: str) -> int:
        # A character takes at most six bytes.
        for start in range(0, len(text), step := _MAX_PACKET // 8):
            self._send("text", text[start : start + step])
        return len(text)

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        self._send("asks")
        while not _attempt_is_ending():
            ready = self._poll()
            if self._operator and self._operator.fileno() in ready:
                with contextlib.suppress(OSError):
                    if line := self._operator.recv(_MAX_PACKET):
                        return line.decode(errors="replace")
                self.hang_up("left")
                break
            if ready and self._operator:
                # The newcomer wins: the other's laptop may be asleep, with its connection still open.
                self.hang_up("replaced")
                break
            if ready and self._listener:
                self._operator = self._listener.accept()[0]
                self._operator.setblocking(True)
                self.write(self._greeting)
                self._send("asks")
        return ""

    def _poll(self) -> list[int]:
        # The run's folder may have been deleted, and made again by the keeper.
        if not os.path.exists(self._path) and os.path.exists(_EVENTS):
            self._listen()
        poller = select.poll()
        for end in filter(None, (self._listener, self._operator)):
            poller.register(end, select.POLLIN)
        return [descriptor for descriptor, _ in poller.poll(_POLL_MS)]

    def hang_up(self, why: str) -> None:
        self._send(why)
        if self._operator:
            self._operator.close()
            self._operator = None

    def _send(self, kind: str, text: str = "") -> None:
        # An operator that has left is noticed at the next read.
        if self._operator:
            with contextlib.suppress(OSError):
                self._operator.send(f"{kind} {text}".encode(errors="backslashreplace"), socket.MSG_NOSIGNAL)


_consoles: dict[int, _Console] = {}


class _Debugger(pdb.Pdb):
    """pdb that never ends the run: quitting leaves the rank waiting for the next operator."""

    def __init__(self, console: _Console, header: str) -> None:
        self._stream = cast(TextIO, console)
        super().__init__(stdin=self._stream, stdout=self._stream, nosigint=True)
        self._console, self._header = console, f"{header}\n" if header else ""

    def cmdloop(self, intro: Any = None) -> None:
        frame, line = entry = self.stack[self.curindex]
        place = f"{os.path.basename(frame.f_code.co_filename)}:{line} in {frame.f_code.co_name}"
        position = self.format_stack_entry(entry, "\n-> ")
        with self._console.waiting(place, greeting=f"{self._header}> {position}\n{self.prompt}"):
            super().cmdloop(intro)

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        """The stack without the frames that started the script."""
        stack, current = super().get_stack(f, t)
        ours = [
            at for at in range(current) if stack[at][0].f_globals.get("__package__") == "rankdeck.runner.rank.start"
        ]
        first = ours[-1] + 1 if ours else 0
        return stack[first:], current - first

    def onecmd(self, line: str) -> bool:
        """Also what a command prints or reads by itself, as `interact` does, goes to the operator."""
        before = sys.stdin, sys.stdout, sys.stderr
        sys.stdin = sys.stdout = sys.stderr = self._stream
        try:
            return super().onecmd(line)
        finally:
            sys.stdin, sys.stdout, sys.stderr = before

    def set_continue(self) -> None:
        super().set_continue()
        if not self.get_all_breaks():
            self._console.hang_up("continued")

    def do_quit(self, arg: str) -> None:
        """q(uit) | exit
        Leave the prompt. The rank waits on; `rankdeck stop` ends the run."""
        self._console.hang_up("left")

    do_q = do_exit = do_quit

    def do_EOF(self, arg: str) -> bool:
        if not _attempt_is_ending():
            return False
        # The script has had its SIGTERM, and must run on if it is to save.
        self._console.hang_up("ended")
        self.clear_all_breaks()
        self.set_continue()
        return True
