"""The keeper's control socket, through which agents on its machine watch and command it."""

import asyncio
import contextlib

from ..base import codec
from ..model.requests import ControlRequest
from .keeper import Keeper


async def serve(keeper: Keeper, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Answer one request. One that this keeper does not know is answered `false`."""
    with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
        try:
            request = codec.loads(ControlRequest, await reader.readline())
        except codec.Malformed:
            answer: object = False
        else:
            if request.do == "watch":
                keeper.journal.watch(writer)
                await reader.read()
                return
            answer = await _carry_out(keeper, request)
        writer.write(codec.dumps(answer) + b"\n")
        await writer.drain()


async def _carry_out(keeper: Keeper, request: ControlRequest) -> object:
    if request.do == "stacks":
        ranks = keeper.attempts.current.ranks if keeper.attempts.current else []
        stacks = await asyncio.gather(*(rank.stack() for rank in ranks))
        return [(rank.state.rank, stack) for rank, stack in zip(ranks, stacks, strict=True)]
    if request.do == "invite":
        return keeper.invitation()
    if request.do == "introduce" and request.spec:
        keeper.introduce(request.spec, request.now)
    elif request.do == "stage":
        keeper.attempts.staged = request.token
    elif request.do == "go":
        keeper.go(request.first_attempt)
    elif request.do == "stop":
        keeper.stop(request.grace, request.superseded)
    else:
        return False
    return True
