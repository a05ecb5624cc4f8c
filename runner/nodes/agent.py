"""The operator's end of an agent: calls the functions of `runner.agent` on a node."""

import asyncio
import contextlib
import functools
import itertools
import typing
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from .. import agent as agent_package
from ..agent.base import codec, wire
from ..agent.machine.commands import Output
from ..errors import RankdeckError
from .link import Channel, NodeDown

P = ParamSpec("P")
T = TypeVar("T")
_KEPT = 1 << 16


class Reader:
    """Buffers a channel. Both methods raise EOFError once it has ended."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._buffer = bytearray()

    async def _fill(self) -> None:
        if not (data := await self._channel.read()):
            raise EOFError
        self._buffer += data

    async def exactly(self, count: int) -> bytes:
        while len(self._buffer) < count:
            await self._fill()
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    async def through(self, end: bytes, limit: int) -> bytes:
        while (position := self._buffer.find(end)) < 0:
            if len(self._buffer) > limit:
                raise codec.Malformed("too much output")
            await self._fill()
        return await self.exactly(position + len(end))


@functools.cache
def _result_type(function: Callable[..., object]) -> Any:
    return typing.get_type_hints(function)["return"]


class Agent:
    """A node's running agent.

    Calls raise NodeDown when the connection ends, and RankdeckError when the node refuses.
    """

    def __init__(self, node: str, channel: Channel, reader: Reader) -> None:
        self.node = node
        self._channel = channel
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Queue[wire.Frame | None]] = {}
        self._down: NodeDown | None = None
        self._receiving = asyncio.create_task(self._receive(reader))

    async def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._request(function, args, kwargs) as (_, replies):
            with contextlib.suppress(ConnectionError):
                await self._channel.drain()
            frame = await self._next(replies)
            return cast(T, self._decode(_result_type(function), frame))

    async def stream(
        self, function: Callable[P, Iterator[T | None]], /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[T, None]:
        """The items of a generator function. To leave early, wrap it in `contextlib.aclosing`."""
        kind = typing.get_args(_result_type(function))[0]
        batch = wire.STREAM_WINDOW // 2
        with self._request(function, args, kwargs) as (request, replies):
            for count in itertools.count(1):
                frame = await self._next(replies)
                if frame.kind != "item":
                    return
                if count % batch == 0:
                    self._send("more", request, batch)
                if (item := self._decode(kind, frame)) is not None:
                    yield item

    def close(self, why: NodeDown | None = None) -> None:
        if self._down is None:
            self._down = why or NodeDown("lost", f"The connection to {self.node} was closed.")
            self._receiving.cancel()
            self._channel.close()
            for replies in self._waiting.values():
                replies.put_nowait(None)

    @contextlib.contextmanager
    def _request(
        self, function: Callable[..., object], args: object, kwargs: object
    ) -> Iterator[tuple[int, asyncio.Queue[wire.Frame | None]]]:
        if self._down:
            raise self._down
        request = next(self._ids)
        module = function.__module__.removeprefix(f"{agent_package.__name__}.")
        try:
            self._send("call", request, (module, function.__name__, args, kwargs))
        except wire.Refusal as refusal:
            raise RankdeckError(f"{self.node}: {refusal.message}") from None
        replies = self._waiting[request] = asyncio.Queue()
        try:
            yield request, replies
        finally:
            if self._waiting.pop(request, None):
                self._send("cancel", request)

    def _send(self, kind: wire.Kind, request: int, body: object = None) -> None:
        if not self._down:
            with contextlib.suppress(ConnectionError):
                self._channel.write(wire.pack(kind, request, body))

    async def _next(self, replies: asyncio.Queue[wire.Frame | None]) -> wire.Frame:
        frame = await replies.get()
        if frame is None:
            assert self._down
            raise self._down
        if frame.kind == "refusal":
            message, fix = self._decode(tuple[str, str], frame)
            raise RankdeckError(f"{self.node}: {message}", fix)
        return frame

    def _decode(self, kind: Any, frame: wire.Frame) -> Any:
        try:
            return codec.decode(kind, frame.body, frame.blobs)
        except codec.Malformed as error:
            self.close(garbage := self._garbage(error))
            raise garbage from None

    def _garbage(self, error: codec.Malformed) -> NodeDown:
        return NodeDown("lost", f"{self.node} sent something that is not the agent's protocol ({error}).")

    async def _receive(self, reader: Reader) -> None:
        try:
            for count in itertools.count(1):
                header = await reader.exactly(wire.HEADER.size)
                frame = wire.unpack(header, await reader.exactly(wire.payload_size(header)))
                if replies := self._waiting.get(frame.id):
                    if replies.qsize() > wire.STREAM_WINDOW:
                        raise codec.Malformed("more items than were asked for")
                    replies.put_nowait(frame)
                    if frame.kind != "item":
                        del self._waiting[frame.id]
                # A node that floods must not starve the keys.
                if count % 64 == 0:
                    await asyncio.sleep(0)
        except codec.Malformed as error:
            self.close(self._garbage(error))
        except (EOFError, OSError):
            self.close(NodeDown("lost", f"The connection to {self.node} was lost."))


async def last_output(stream: AsyncGenerator[Output, None]) -> tuple[bytes, Output]:
    """The end of a program's output, and the item that tells how it ended."""
    said, last = b"", Output()
    async with contextlib.aclosing(stream):
        async for last in stream:
            said = (said + last.data)[-_KEPT:]
    return said, last
