"""One node's side of the copying: answers the leader and the other members."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ..base import codec
from ..base.clock import uptime
from ..mesh.channel import Channel
from . import transfer
from .model import Answer, Call, File, Look, Save
from .store import Store
from .workdir import Workdir

T = TypeVar("T")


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
        self._early: tuple[str, asyncio.Task[None]] | None = None
        """The blob that this node began to fetch before any save had it, and that transfer."""

    async def on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)

    async def serve(self, channel: Channel) -> None:
        while True:
            call = codec.loads(Call, await channel.receive())
            if call.do in ("send", "send-early"):
                read = self._store.read if call.do == "send" else self._workdir.read_early
                for path, file in call.files.items():
                    await transfer.send(channel, read(path, file))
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
        if self._early:
            self._early[1].cancel()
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
            elif call.do == "fetch-early":
                for path, file in call.files.items():
                    await self._fetch_early(path, file)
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

    async def _fetch_early(self, path: str, file: File) -> None:
        """Begin to fetch a file that the next save will probably have, in place of any earlier such file."""

        async def fetch() -> None:
            # The save will try again, and name what is wrong.
            with contextlib.suppress(OSError):
                await self.on_disk(self._store.require_room, file.size)
                await transfer.fetch(self._store, self._dial, {path: file}, [file.writer], early=True)

        if not (self._early and self._early[0] == file.blob(path)):
            await self._end_early(needed=())
            self._early = file.blob(path), asyncio.create_task(fetch())

    async def _end_early(self, needed: Collection[str]) -> None:
        """Wait for the early blob if it is among the `needed`, or else drop it."""
        if self._early:
            blob, fetching = self._early
            if blob not in needed:
                fetching.cancel()
            await asyncio.wait([fetching])
            if blob not in needed:
                await self.on_disk(self._store.discard, {blob})
            self._early = None

    async def _adopt(self, save: Save, call: Call) -> None:
        await self._end_early(needed=save.blobs)
        missing = await self.on_disk(self._store.missing, save)
        await self.on_disk(self._store.require_room, sum(file.size for file in missing.values()))
        await transfer.fetch(self._store, self._dial, missing, [node for node in call.sources if node != self._node])
        committed = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._adopted, save, [])
        kept = await self.on_disk(self._workdir.adopt, save, call.files, call.stage == "training", committed)
        self._adopted(save, kept)
