"""Ties the copying of `shared` paths to the attempts."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from ..base import codec, processes
from ..base.clock import uptime
from ..mesh import peers
from ..mesh.channel import Channel
from ..model.record import Notice
from ..model.spec import RunSpec
from ..shared.leader import Leader
from ..shared.member import Member
from ..shared.model import Answer, Call, CopyFailed, Save
from ..shared.store import Store
from ..shared.workdir import Workdir
from .consensus import SILENCE, Consensus
from .context import Failure, KeeperContext

STOP_PATIENCE = 20.0
"""Seconds that a stop waits for the last save to be copied. The next launch does whatever is left."""
_LOOK_INTERVAL = 0.25
_LONGEST_PAUSE = 5.0
_FAILED = "shared-copy-failed"


class Sharing:
    """`spec` gives the run's spec with the addresses, once those are known."""

    def __init__(self, context: KeeperContext, spec: Callable[[], RunSpec], consensus: Consensus, key: str) -> None:
        self.saved_at: float | None = None
        self._context, self._spec, self._consensus, self._key = context, spec, consensus, key
        path, roots = Path(spec().node(context.node).workdir), spec().shared
        self._store = Store(path, roots, context.node, f"{spec().id}.{spec().generation}")
        workdir = Workdir(path, roots, context.node, self._store, self._open_files)
        self._member = Member(context.node, self._store, workdir, self._dial, self._adopted)
        self._channels: dict[str, Channel] = {}
        self._leader: Leader | None = None
        self._deadline = float("inf")

    async def serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, known: Callable[[], None]
    ) -> None:
        channel = Channel(reader, writer)
        await channel.greet(self._key, dialled=False)
        known()
        await self._member.serve(channel)

    async def arrive(self) -> None:
        """Get ready to be a member. It comes before this node's vote, so that the leader finds it ready."""
        with contextlib.suppress(OSError):
            # A disk that refuses this refuses the leader's first call too, which names the cause.
            await self._member.on_disk(self._store.arrive)

    async def align(self) -> bool:
        """As the first member, give all members the same contents before the attempt. False where that failed."""
        self._leader = self._lead()
        try:
            return await self._unless(lambda: not self._consensus.state.in_attempt, self._leader.align("opening"))
        except CopyFailed as failure:
            self._context.notify(notice := _failure_notice(failure))
            self._context.failed(Failure("launch", notice.text, notice.fix))
            return False

    def _lead(self) -> Leader:
        state = self._consensus.state
        return Leader(self._ask, state.attempt, state.members, int(self._spec().created), self._context.clock.now)

    async def follow(self) -> None:
        """Copy each finished save for as long as the ranks train. Runs until it is cancelled."""
        self._member.ranks_are_gone.clear()
        self._context.retract(_FAILED)
        leader = self._leader if self._consensus.state.members[0] == self._context.node else None
        while leader:
            try:
                if await leader.copy_finished_save():
                    self._context.retract(_FAILED)
                    self._context.saved()
            except CopyFailed as failure:
                # By then, an attempt that is merely ending has cancelled this.
                await asyncio.sleep(SILENCE)
                self._context.notify(_failure_notice(failure))
            await asyncio.sleep(min(max(_LOOK_INTERVAL, 5 * leader.seconds_to_look), _LONGEST_PAUSE))

    def attempt_is_ending(self) -> None:
        self._member.end_attempt(self._consensus.state.attempt)
        self._hang_up()

    async def ranks_ended(self, succeeded: bool) -> None:
        if succeeded:
            with contextlib.suppress(OSError):
                await self._member.on_disk(self._store.end_training)
        self._member.ranks_are_gone.set()

    def hurry(self, seconds: float) -> None:
        self._deadline = min(self._deadline, uptime() + seconds)

    async def close(self) -> None:
        """Copy the run's last save. With a member missing, that is left to the next launch."""
        state, node = self._consensus.state, self._context.node
        if state.outcome == "stopped":
            self.hurry(STOP_PATIENCE)

        def too_late() -> bool:
            others = set(state.members) - {node}
            left_out = any(peer.attempt > state.attempt for peer in self._consensus.peers.values())
            return left_out or uptime() >= self._deadline or bool(others & self._consensus.lost)

        try:
            if state.members[:1] == (node,):
                await self._unless(too_late, self._lead().align("closing"))
            elif node in state.members[1:]:
                await self._unless(too_late, self._ask(state.members[0], Call("await-end")))
        except CopyFailed as failure:
            if state.members[0] == node:
                self._context.notify(_failure_notice(failure))
        self._member.run_is_over.set()
        self._member.interrupt()
        await self._member.on_disk(self._store.leave)

    async def _unless(self, given_up: Callable[[], bool], work: Coroutine[Any, Any, object]) -> bool:
        """Do `work`. False where it was given up first."""
        if given_up():
            work.close()
            return False
        task = asyncio.create_task(work)
        while not task.done() and not given_up():
            await asyncio.wait([task], timeout=0.05)
        if task.done():
            task.result()
            return True
        task.cancel()
        self._hang_up()
        return False

    async def _dial(self, node: str) -> Channel:
        try:
            reader, writer = await self._context.transport.connect(self._spec().node(node))
        except OSError as error:
            raise ConnectionError(os.strerror(error.errno) if error.errno else str(error)) from None
        channel = Channel(reader, writer)
        try:
            writer.write(peers.OTHER_BUSINESS)
            await channel.greet(self._key, dialled=True)
        except BaseException:
            channel.close()
            raise
        return channel

    async def _ask(self, node: str, call: Call) -> Answer:
        """Make a call, again if the connection breaks. A node that is lost ends the attempt before this gives up."""
        if node == self._context.node:
            return await self._member.answer(call)
        deadline = None
        while True:
            try:
                channel = self._channels[node] = self._channels.get(node) or await self._dial(node)
                await channel.tell(call)
                return codec.loads(Answer, await channel.receive())
            except OSError as error:
                if broken := self._channels.pop(node, None):
                    broken.close()
                deadline = deadline or uptime() + self._spec().node_timeout + 2 * SILENCE
                if uptime() > deadline or (call.do == "await-end" and not broken):
                    raise CopyFailed(node, f"{self._context.node} cannot connect to it: {error}") from None
                await asyncio.sleep(_LOOK_INTERVAL)

    def _hang_up(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _open_files(self) -> set[str]:
        paths = set()
        for process in processes.family_of(str(self._context.folder.path)):
            paths |= processes.files_open_for_writing(process)
        return paths

    def _adopted(self, save: Save, kept: list[Path]) -> None:
        self.saved_at = save.time or None
        if kept:
            node, place = self._context.node, os.path.commonpath(kept)
            text = f"files on {node} that were not part of the newest whole save were moved aside"
            self._context.log.note(f"{text}: {place}")
            self._context.notify(
                Notice("shared-kept-aside", node, text, place, "Delete them once you do not need them.")
            )
        self._context.changed()


def _failure_notice(failure: CopyFailed) -> Notice:
    text = f"the shared paths could not be copied on {failure.node}: {failure.reason}"
    fix = f"A node needs room for them twice, and for one more save. Look at the disk and network of {failure.node}."
    return Notice(_FAILED, failure.node, text, fix=fix)
