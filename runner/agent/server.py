"""The agent's main loop: runs this package's functions on request, each in a thread of its own.

A function's annotations are its wire format. A generator function is a stream. It must yield at least
every second or so, None if it has nothing to say, since that is when it can be cancelled.
"""

import contextlib
import functools
import importlib
import os
import threading
import time
import types
import typing
from collections.abc import Generator
from typing import BinaryIO

from .base import cache, codec, wire
from .tunnel import key_lines

SILENCE_LIMIT = 120
"""Seconds without a request after which the operator counts as gone; sshd alone may take hours."""


class _Stream:
    def __init__(self, module: str) -> None:
        self.only_reads = module in ("machine.sampler", "runs.watch", "model.logfile")
        self.credit = threading.Semaphore(wire.STREAM_WINDOW)
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        self.credit.release()


class Server:
    def __init__(self, requests: BinaryIO, replies: BinaryIO) -> None:
        self._requests = requests
        self._replies = replies
        self._writing = threading.Lock()
        self._running: dict[int, tuple[threading.Thread, _Stream]] = {}
        self._last_heard = time.monotonic()
        self._closed = threading.Event()

    def serve(self) -> None:
        threading.Thread(target=self._read, daemon=True).start()
        while time.monotonic() - self._last_heard < SILENCE_LIMIT:
            if self._closed.wait(5):
                break
        running = [(thread, stream) for thread, stream in list(self._running.values()) if not stream.only_reads]
        for _, stream in running:
            stream.cancel()
        # Streams get a moment to end what they started.
        deadline = time.monotonic() + 3
        for thread, _ in running:
            thread.join(max(0, deadline - time.monotonic()))

    def _read(self) -> None:
        try:
            while len(header := self._requests.read(wire.HEADER.size)) == wire.HEADER.size:
                self._accept(wire.unpack(header, self._requests.read(wire.payload_size(header))))
        except (OSError, codec.Malformed):
            pass
        finally:
            self._closed.set()

    def _accept(self, frame: wire.Frame) -> None:
        self._last_heard = time.monotonic()
        if frame.kind == "call":
            stream = _Stream(frame.body[0])
            thread = threading.Thread(target=self._answer, args=(frame, stream), daemon=True)
            self._running[frame.id] = thread, stream
            thread.start()
        elif running := self._running.get(frame.id):
            if frame.kind == "more":
                running[1].credit.release(frame.body)
            else:
                running[1].cancel()

    def _answer(self, frame: wire.Frame, stream: _Stream) -> None:
        try:
            result = _invoke(frame)
            if isinstance(result, types.GeneratorType):
                self._pump(frame.id, result, stream)
                result = None
            self._send("result", frame.id, result)
        except wire.Refusal as refusal:
            self._send("refusal", frame.id, (refusal.message, refusal.fix))
        except OSError as error:
            place = f": {error.filename}" if error.filename else ""
            self._send("refusal", frame.id, (f"{error.strerror or error}{place}", ""))
        except Exception as error:
            self._send("refusal", frame.id, (f"The agent failed in {frame.body[1]}: {error!r}", ""))
        finally:
            del self._running[frame.id]

    def _pump(self, request: int, items: Generator[object, None, object], stream: _Stream) -> None:
        with contextlib.closing(items):
            for item in items:
                if item is not None:
                    stream.credit.acquire()
                if stream.cancelled:
                    return
                if item is not None:
                    self._send("item", request, item)

    def _send(self, kind: wire.Kind, request: int, body: object) -> None:
        data = wire.pack(kind, request, body)
        # A broken pipe also ends the reading thread, and with it the agent.
        with self._writing, contextlib.suppress(OSError):
            self._replies.write(data)
            self._replies.flush()


_hints = functools.cache(typing.get_type_hints)


def _invoke(frame: wire.Frame) -> object:
    module, name, positional, named = frame.body
    function = getattr(importlib.import_module(f".{module}", __package__), name)
    hints = _hints(function)
    arguments = {**dict(zip(function.__code__.co_varnames, positional, strict=False)), **named}
    return function(**{key: codec.decode(hints[key], value, frame.blobs) for key, value in arguments.items()})


def main(requests: BinaryIO) -> None:
    # Nothing else may write to the channel: a library's stray print goes to standard error.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    cache.tend_in_background()
    key_lines.remove_stale()
    Server(requests, replies).serve()
    os._exit(0)
