"""Brings files from one member's store to another's. A file travels in chunks, and an empty one ends it."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

from ..base.files import whole_file
from ..mesh.channel import Channel
from .model import Call, File
from .store import CHUNK, Store

_FLUSH_EVERY = 32 << 20


async def send(channel: Channel, chunks: Iterator[bytes]) -> None:
    with contextlib.suppress(FileNotFoundError):
        while chunk := await asyncio.to_thread(next, chunks, b""):
            await channel.send(chunk)
    await channel.send(b"")


async def fetch(
    store: Store,
    dial: Callable[[str], Awaitable[Channel]],
    files: dict[str, File],
    sources: Sequence[str],
    early: bool = False,
) -> None:
    """Put each file on this node's disk, from the first of `sources` that has it. `early` is before it is captured."""
    with contextlib.ExitStack() as cleanup:
        channels: dict[str, Channel] = {}
        for path, file in files.items():
            failure = "no other member has it"
            for source in sources:
                try:
                    if source not in channels:
                        channels[source] = cleanup.enter_context(contextlib.closing(await dial(source)))
                    await channels[source].tell(Call("send-early" if early else "send", files={path: file}))
                    with contextlib.suppress(EOFError):
                        await _receive(channels[source], store.blob(file.blob(path)), file.size)
                        break
                except (ConnectionError, TimeoutError) as error:
                    failure = f"{source}: {error}"
                    channels.pop(source, None)
            else:
                raise OSError(f"{path} could not be fetched ({failure})")


async def _receive(channel: Channel, blob: Path, size: int) -> None:
    """Raises EOFError where the other side does not have all of it."""
    with whole_file(blob) as copy:
        flushing: asyncio.Future[None] | None = None
        while chunk := await channel.receive(CHUNK):
            await asyncio.to_thread(copy.write, chunk)
            # Bit by bit, beside the transfer, so that little is left to wait for at its end.
            if not copy.tell() % _FLUSH_EVERY and (not flushing or flushing.done()):
                flushing = asyncio.ensure_future(asyncio.to_thread(os.fdatasync, copy.fileno()))
        if flushing:
            await flushing
        if copy.tell() != size:
            raise EOFError
        await asyncio.to_thread(copy.flush)
        await asyncio.to_thread(os.fsync, copy.fileno())
