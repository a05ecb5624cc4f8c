"""One node's side of the copying: answers the leader and the other members."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..base import codec
from ..base.clock import uptime
from ..mesh.channel import Channel
from ..model.record import HeldSave
from . import transfer
from .model import Answer, Call, Change, File, Look, Save
from .script import Script
from .store import Store, Training
from .workdir import Upset, Workdir

T = TypeVar("T")


class Member:
    """`changed` is told what the store holds, and what was moved or put back for it.

    `script` is that of the attempt that ran here last. If the script `is_opaque`, as a shell script is,
    it does not tell what it deletes.
    """

    def __init__(
        self,
        node: str,
        store: Store,
        workdir: Workdir,
        script: Script,
        dial: Callable[[str], Awaitable[Channel]],
        changed: Callable[[tuple[HeldSave, ...], Upset], None],
        is_opaque: bool = False,
    ) -> None:
        self.script = script
        self.ranks_are_gone, self.run_is_over = asyncio.Event(), asyncio.Event()
        self.ranks_are_gone.set()
        self._node, self._store, self._workdir, self._dial, self._changed = node, store, workdir, dial, changed
        self._is_opaque = is_opaque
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
            call = await asyncio.to_thread(codec.loads, Call, await channel.receive())
            if call.do in ("send", "send-early"):
                read = self._store.read if call.do == "send" else self._workdir.read_early
                for path, file in call.files.items():
                    await transfer.send(channel, read(path, file))
            else:
                await channel.send(await asyncio.to_thread(codec.dumps, await self.answer(call)))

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
        self.script.interrupted()
        if self._early:
            self._early[1].cancel()
        if self._working and self._working[0].stage != "closing":
            self.interrupt()

    def interrupt(self) -> None:
        if self._working:
            self._working[1].cancel()

    async def ranks_ended(self, ranks: int) -> None:
        """Write down how the node's `ranks` ended, for whoever decides on what they left."""
        with contextlib.suppress(OSError):
            if ranks and (training := await self.on_disk(self._store.training)):
                self.script.stop_asking()
                written = {path: c for path, c in (await self._changes()).items() if c.file and not c.loose}
                await self.on_disk(self._workdir.flush, written)
                step = max((change.step for change in written.values()), default=0)
                ending = self.script.ending(ranks, step, await self.on_disk(self._workdir.last_date, written))
                await self.on_disk(
                    self._store.note_training, Training(training.members, ending, (*self._workdir.removed,))
                )
        self.ranks_are_gone.set()

    async def _work(self, call: Call) -> Answer:
        if call.stage != "training":
            await self.ranks_are_gone.wait()
        workdir = self._workdir
        try:
            if call.do == "look":
                return Answer(look=await self._look(call))
            if call.do == "describe":
                return Answer(save=self._store.save if call.number is None else self._store.saves.get(call.number))
            if call.do == "capture":
                return Answer(files=await self.on_disk(workdir.capture, call.files))
            if call.do == "question":
                self.script.ask(await self.on_disk(workdir.digest), workdir.left_out, workdir.moving)
            elif call.do == "adopt" and call.save:
                await self._adopt(call.save, call)
            elif call.do == "release":
                self.script.release()
            elif call.do == "set-aside":
                await self._tell(await self.on_disk(workdir.set_aside))
            elif call.do == "fetch-early":
                for path, file in call.files.items():
                    await self._fetch_early(path, file)
            elif call.do == "finish":
                await self.on_disk(self._store.refresh)
                await self.on_disk(
                    self._store.note_training, Training(call.members) if call.stage == "opening" else None
                )
                await self._tell(Upset())
            return Answer()
        except OSError as error:
            return Answer(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}")

    async def _look(self, call: Call) -> Look:
        disk, training = await self.on_disk(self._prepare_look, call)
        changes = await self._changes()
        await self._tell(Upset())
        return Look(
            version=self._store.save.version,
            disk=disk,
            changes=changes,
            ranks=self.script.ranks(),
            ending=training.ending if training else None,
            trained_with=training.members if training else (),
            first_step=self.script.first_step,
            held=tuple(self._store.saves),
        )

    def _prepare_look(self, call: Call) -> tuple[str, Training | None]:
        disk = self._store.first_on_this_disk(call.members)
        if call.stage != "training" and disk == self._node:
            self._store.open()
        self._store.refresh()
        if call.lessons:
            self.script.first_step = call.lessons.first_step
            self._workdir.moving = self._workdir.moving | set(call.lessons.moving)
            if disk == self._node:
                self._store.keep(call.lessons.keep)
        training = None if call.stage == "training" else self._store.training()
        if training:
            self._workdir.removed |= set(training.removed)
        return disk, training

    async def _changes(self) -> dict[str, Change]:
        written = await self.on_disk(self._workdir.written, uptime())
        # Heard after the look, so that no deletion is seen before the script has told of it.
        doings = self.script.doings()
        if self._is_opaque and self._workdir.written_here:
            doings = dataclasses.replace(doings, removed=frozenset([""]))
        return await self.on_disk(self._workdir.changes, written, doings, uptime())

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
        self.script.stop_asking()
        await self._end_early(needed=await self.on_disk(lambda: save.blobs))
        missing = await self.on_disk(self._store.missing, save)
        await self.on_disk(self._store.require_room, sum(file.size for file in missing.values()))
        await transfer.fetch(self._store, self._dial, missing, [node for node in call.sources if node != self._node])
        loop = asyncio.get_running_loop()

        def committed() -> None:
            loop.call_soon_threadsafe(self._changed, self._store.held(), Upset())

        await self._tell(await self.on_disk(self._workdir.adopt, save, call.files, call.stage == "training", committed))

    async def _tell(self, upset: Upset) -> None:
        self._changed(await self.on_disk(self._store.held), upset)
