"""The keeper's control socket, through which agents on its machine watch and command it."""

import asyncio
import contextlib
from dataclasses import dataclass

from .. import codec
from ..spec import RunSpec
from .keeper import Keeper


@dataclass(frozen=True)
class ControlRequest:
    """Later releases must go on sending `watch`, `stop` and `stacks` as they are: old keepers outlive upgrades."""

    do: str
    spec: RunSpec | None = None
    now: float = 0.0
    token: str | None = None
    first_attempt: int = 1
    grace: float | None = None
    superseded: bool = False


async def serve(keeper: Keeper, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
        request = codec.loads(ControlRequest, await reader.readline())
        answer: object = True
        if request.do == "watch":
            keeper.journal.watch(writer)
            await reader.read()
            return
        if request.do == "introduce" and request.spec:
            keeper.introduce(request.spec, request.now)
        elif request.do == "stage":
            keeper.attempts.staged = request.token
        elif request.do == "go":
            keeper.go(request.first_attempt)
        elif request.do == "stop":
            keeper.stop(request.grace, request.superseded)
        elif request.do == "stacks":
            ranks = keeper.attempts.current.ranks if keeper.attempts.current else []
            stacks = await asyncio.gather(*(rank.stack() for rank in ranks))
            answer = [(rank.state.rank, stack) for rank, stack in zip(ranks, stacks, strict=True)]
        writer.write(codec.dumps(answer) + b"\n")
        await writer.drain()
