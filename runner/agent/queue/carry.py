"""Carries a run's files from one node's queue to another's, so that no operator has to be there.

A run needs them before it starts if it has trained on other nodes before, or if it starts `--from` another run.
"""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from ..base import codec
from ..base.clock import in_time, uptime
from ..base.wire import Refusal
from ..mesh import peers
from ..mesh.channel import Channel
from ..mesh.transport import Transport
from ..model.record import Outcome, Record
from ..sync import copies, files, outputs, run_folders
from ..sync.batches import Batch, read_batches
from ..sync.outputs import Found
from .agreement import SILENCE, Agreement
from .keeper_scan import records_of
from .model import PeerGroup, Ticket

T = TypeVar("T")
_PAGE = 2000
_PATIENCE = 120.0
"""Seconds for which a peer may say nothing in the middle of a copy."""
_CLOCK_SLACK = 2.0


@dataclass(frozen=True)
class Holding:
    """The newest generation of a run that has trained on a node. `members` are the nodes of its last attempt."""

    generation: int = 0
    members: tuple[str, ...] = ()
    outcome: Outcome | None = None
    is_live: bool = False


@dataclass(frozen=True)
class Request:
    """Asks about the generations of `run` below `before`."""

    do: Literal["describe", "list", "read"]
    run: str
    before: int
    with_saves: bool = False
    listed: tuple[Found, ...] = ()


class Carrier:
    def __init__(self, group: PeerGroup, node: str, transport: Transport, agreement: Agreement) -> None:
        self._group, self._node, self._transport, self._agreement = group, node, transport, agreement

    async def gather(self, ticket: Ticket, generation: int) -> str:
        """Fetch what the run's folder is to start with, and return a line that says what that was. Raises Refusal."""
        spec, folder = ticket.spec, ticket.spec.node(self._node).workdir
        earlier = Request("describe", spec.id, generation, with_saves=True)
        holders = await self._find(earlier, ticket, all_members=False) if generation > 1 else []
        if self._node in holders:
            return "It goes on with the files that it had here."
        if holders:
            await self._fetch(earlier, holders, folder)
            await asyncio.to_thread(run_folders.set_aside, folder)
            return f"It goes on with its files from {', '.join(holders)}."
        if spec.label.origin:
            origin = Request("describe", spec.label.origin, 1 << 30)
            await self._fetch(origin, await self._find(origin, ticket, all_members=True), folder)
        return "None of its files could be reached, so it begins anew."

    async def _find(self, request: Request, ticket: Ticket, all_members: bool) -> list[str]:
        """The nodes that hold the newest files of the run, in rank order, once it has ended on them."""
        least, deadline = ticket.sources.get(request.run, 0), uptime() + max(SILENCE, ticket.spec.node_timeout)
        while True:
            asked = [node for node in self._group.names if node not in self._agreement.absent]
            answers = dict(zip(asked, await asyncio.gather(*(self._describe(n, request) for n in asked)), strict=True))
            newest = max(answers.values(), key=lambda holding: (holding.generation, holding.outcome == "succeeded"))
            holders = [n for n in newest.members if n in answers and answers[n].generation == newest.generation]
            is_whole = len(holders) == len(newest.members) and newest.outcome == "succeeded"
            if any(holding.is_live for holding in answers.values()):
                deadline = uptime() + max(SILENCE, ticket.spec.node_timeout)
            elif newest.generation >= least and (is_whole or not all_members):
                return holders
            elif uptime() > deadline:
                raise Refusal(f"the output of {request.run} is on a node that cannot be reached, or was removed")
            await asyncio.sleep(0.2)

    async def _describe(self, node: str, request: Request) -> Holding:
        with contextlib.suppress(OSError, codec.Malformed):
            async for answer in self._ask(node, request):
                return codec.loads(Holding, answer)
        return Holding()

    async def _fetch(self, request: Request, holders: Sequence[str], folder: str) -> None:
        """Copy the holders' files into the run's incoming folder. Where several have one path, the first counts."""
        incoming = run_folders.incoming(folder)
        unfinished, taken = f"{incoming}.part", dict[str, Found]()
        try:
            for leftover in (incoming, unfinished):
                await asyncio.to_thread(copies.discard, leftover)
            os.makedirs(unfinished)
            for node in holders:
                listing = dataclasses.replace(request, do="list", with_saves=request.with_saves and not taken)
                pages = [codec.decode(list[Found], codec.parse(page)) async for page in self._ask(node, listing)]
                listed = [file for page in pages for file in page if file.path not in taken]
                await self._read(node, request, listed, unfinished)
                taken |= {file.path: file for file in listed}
            await asyncio.to_thread(copies.complete, unfinished, list(taken.values()))
            os.rename(unfinished, incoming)
        except (OSError, codec.Malformed, Refusal) as error:
            await asyncio.to_thread(copies.discard, unfinished)
            raise Refusal(f"the output of {request.run} could not be copied to {self._node}: {error}") from None

    async def _read(self, node: str, request: Request, listed: Sequence[Found], folder: str) -> None:
        for start in range(0, len(listed), _PAGE):
            page = tuple(listed[start : start + _PAGE])
            answers = self._ask(node, dataclasses.replace(request, do="read", listed=page))
            async for header in answers:
                batch = Batch(codec.decode(list[tuple[int, int]], codec.parse(header)), await anext(answers))
                await asyncio.to_thread(copies.append, folder, [page[at].path for at, _ in batch.pieces], batch)

    async def _ask(self, node: str, request: Request) -> AsyncIterator[bytes]:
        if node == self._node:
            async for answer in self._answer(request):
                yield answer
            return
        reader, writer = await self._transport.connect(next(each for each in self._group.nodes if each.name == node))
        with contextlib.closing(channel := Channel(reader, writer)):
            writer.write(peers.OTHER_BUSINESS)
            await _promptly(channel.greet(self._group.key, dialled=True))
            await channel.tell(request)
            # Each answer follows a `+`, as a file's piece may be empty. A lone `.` is the end.
            while (message := await _promptly(channel.receive())) != b".":
                yield message[1:]

    async def serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, known: Callable[[], None]
    ) -> None:
        channel = Channel(reader, writer)
        await channel.greet(self._group.key, dialled=False)
        known()
        async for answer in self._answer(codec.loads(Request, await channel.receive())):
            await channel.send(b"+" + answer)
        await channel.send(b".")

    async def _answer(self, request: Request) -> AsyncIterator[bytes]:
        found = records_of(self._group.project, [request.run]).get(request.run, [])
        own = [record for record in found if record.node == self._node and record.generation < request.before]
        trained = [record for record in own if record.attempts and _has_folder(record)]
        record = max(trained, key=lambda record: record.generation, default=None)
        if request.do == "describe":
            holding = Holding(record.generation, record.attempts[-1].members, record.outcome) if record else Holding()
            yield codec.dumps(dataclasses.replace(holding, is_live=any(each.phase != "ended" for each in own)))
        elif not record:
            raise FileNotFoundError(f"{self._node} no longer has it")
        elif request.do == "list":
            offset = next((ticket.clock_offset for ticket in self._agreement.tickets.values()), 0.0)
            listed = await asyncio.to_thread(_output_of, record, offset, request.with_saves)
            for start in range(0, len(listed), _PAGE):
                yield codec.dumps(listed[start : start + _PAGE])
        else:
            batches = read_batches(record.workdir, copies.parts(request.listed))
            while batch := await asyncio.to_thread(next, batches, None):
                yield codec.dumps(batch.pieces)
                yield batch.data


async def _promptly(answer: Awaitable[T]) -> T:
    try:
        return await in_time(answer, _PATIENCE)
    except asyncio.TimeoutError:
        raise TimeoutError("the other node stopped answering") from None


def _has_folder(record: Record) -> bool:
    return not record.queued or run_folders.is_made(record.workdir)


def _output_of(record: Record, clock_offset: float, with_saves: bool) -> list[Found]:
    """What the run wrote. In a plain run's workdir that is its `shared` paths, and what changed while it trained."""
    folder, saves = record.workdir, [run_folders.SAVES] * with_saves
    listed = [file for page in outputs.find(folder, [], []) for file in page]
    if not record.queued:
        first, last = record.created - clock_offset - _CLOCK_SLACK, record.updated - clock_offset + _CLOCK_SLACK
        listed = [
            file
            for file in listed
            if files.within(file.path, record.shared)
            or ((file.link or first <= file.modified / 1e9 <= last) and not files.is_source(file.path))
        ]
    listed += [file for path in saves for page in outputs.find(folder, [path], []) for file in page]
    return [_within_its_folder(file, folder) for file in listed]


def _within_its_folder(file: Found, folder: str) -> Found:
    """Make a link into `folder` relative. In the copy it would otherwise lead back to the original's files."""
    if file.link and file.link.startswith(f"{folder}/"):
        return dataclasses.replace(file, link=os.path.relpath(file.link, os.path.dirname(f"{folder}/{file.path}")))
    return file
