"""One node's side of the copying: answers the leader, and sends and fetches blobs."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from .. import codec
from ..keeper.clock import uptime
from .channel import Channel
from .model import File, Look, Save
from .store import Store, whole_file
from .workdir import Workdir

T = TypeVar("T")
Stage = Literal["opening", "training", "closing"]
"""Before an attempt, during it, and after the run's last one."""
_CHUNK = 256 << 10
_FLUSH_EVERY = 32 << 20


@dataclass(frozen=True)
class Call:
    """`files` are those to capture, or for `adopt` the member's own that the save was made from."""

    do: Literal["look", "describe", "capture", "adopt", "finish", "fetch", "await-end"]
    attempt: int = 0
    members: tuple[str, ...] = ()
    stage: Stage = "training"
    files: dict[str, File] = field(default_factory=dict)
    save: Save | None = None
    sources: tuple[str, ...] = ()
    blob: str = ""


@dataclass(frozen=True)
class Answer:
    problem: str = ""
    look: Look | None = None
    save: Save | None = None
    files: dict[str, File] = field(default_factory=dict)


class Member:
    """`adopted` is told of each save that this node holds, and of the files that were moved aside for it."""

    def __init__(
        self,
        node: str,
        store: Store,
        workdir: Workdir,
        dial: Callable[[str], Awaitable[Channel]],
        adopted: Callable[[Save, list[Path]], None],
    ) -> None:
        self.ranks_are_gone, self.run_is_over = asyncio.Event(), asyncio.Event()
        self.ranks_are_gone.set()
        self._node, self._store, self._workdir, self._dial, self._adopted = node, store, workdir, dial, adopted
        # One thread, so that work for a leader that has given up ends before the next one's begins.
        self._disk = ThreadPoolExecutor(1)
        self._attempt = self._ended = 0
        self._working: tuple[Call, asyncio.Task[Answer]] | None = None

    async def on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)

    async def serve(self, channel: Channel) -> None:
        while True:
            call = codec.loads(Call, await channel.receive())
            if call.do == "fetch":
                await self._send_blob(channel, call.blob)
            else:
                await channel.tell(await self.answer(call))

    async def answer(self, call: Call) -> Answer:
        if call.do == "await-end":
            await self.run_is_over.wait()
            return Answer()
        if call.attempt < self._attempt or (call.attempt <= self._ended and call.stage != "closing"):
            return Answer("its attempt has ended")
        self._attempt = call.attempt
        self.interrupt()
        working = asyncio.create_task(self._work(call))
        self._working = call, working
        await asyncio.wait([working])
        return Answer("its attempt has ended") if working.cancelled() else working.result()

    def end_attempt(self, attempt: int) -> None:
        """Copy nothing more for it: a dying rank closes its half-written files, which would then pass for finished."""
        self._ended = attempt
        if self._working and self._working[0].stage != "closing":
            self.interrupt()

    def interrupt(self) -> None:
        if self._working:
            self._working[1].cancel()

    async def _work(self, call: Call) -> Answer:
        if call.stage != "training":
            await self.ranks_are_gone.wait()
        try:
            if call.do == "look":
                look = await self.on_disk(self._look, call)
                self._adopted(self._store.save, [])
                return Answer(look=look)
            if call.do == "capture":
                return Answer(files=await self.on_disk(self._workdir.capture, call.files))
            if call.do == "adopt" and call.save:
                await self._adopt(call.save, call)
            elif call.do == "finish":
                await self.on_disk(self._finish, call)
                self._adopted(self._store.save, [])
            return Answer(save=self._store.save if call.do == "describe" else None)
        except OSError as error:
            return Answer(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}")

    def _look(self, call: Call) -> Look:
        disk = self._store.first_on_this_disk(call.members)
        if call.stage != "training" and disk == self._node:
            self._store.open()
        self._store.refresh()
        interrupted, rebooted = self._store.interruption()
        return Look(self._store.save.version, disk, self._workdir.changes(uptime()), interrupted, rebooted)

    def _finish(self, call: Call) -> None:
        self._store.refresh()
        if call.stage == "opening":
            self._store.begin_training(call.members)
        else:
            self._store.end_training()

    async def _adopt(self, save: Save, call: Call) -> None:
        missing = await self.on_disk(self._store.missing, save)
        await self.on_disk(self._store.require_room, sum(file.size for file in missing.values()))
        with contextlib.ExitStack() as cleanup:
            channels: dict[str, Channel] = {}
            for path, file in missing.items():
                failure = "no other member has it"
                for source in (node for node in call.sources if node != self._node):
                    try:
                        if source not in channels:
                            channels[source] = cleanup.enter_context(contextlib.closing(await self._dial(source)))
                        if await self._fetch(channels[source], path, file):
                            break
                    except (ConnectionError, TimeoutError) as error:
                        failure = f"{source}: {error}"
                        channels.pop(source, None)
                else:
                    raise OSError(f"{path} could not be fetched ({failure})")
        committed = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._adopted, save, [])
        kept = await self.on_disk(self._workdir.adopt, save, call.files, call.stage == "training", committed)
        self._adopted(save, kept)

    async def _fetch(self, channel: Channel, path: str, file: File) -> bool:
        """False where the other side does not have the blob."""
        blob = self._store.blob(file.blob(path))
        await channel.tell(Call("fetch", blob=blob.name))
        if codec.parse(await channel.receive()) != file.size:
            return False
        with whole_file(blob, blob.with_suffix(".arriving")) as copy:
            flushing: asyncio.Future[None] | None = None
            while copy.tell() < file.size:
                await asyncio.to_thread(copy.write, await channel.receive(_CHUNK))
                # Bit by bit, beside the transfer, so that little is left to wait for at its end.
                if not copy.tell() % _FLUSH_EVERY and (not flushing or flushing.done()):
                    flushing = asyncio.ensure_future(asyncio.to_thread(os.fdatasync, copy.fileno()))
            if flushing:
                await flushing
            await asyncio.to_thread(copy.flush)
            await asyncio.to_thread(os.fsync, copy.fileno())
        return True

    async def _send_blob(self, channel: Channel, name: str) -> None:
        try:
            blob = self._store.read(name)
        except FileNotFoundError:
            await channel.tell(None)
            return
        with blob:
            await channel.tell(os.fstat(blob.fileno()).st_size)
            while chunk := await asyncio.to_thread(blob.read, _CHUNK):
                await channel.send(chunk)
