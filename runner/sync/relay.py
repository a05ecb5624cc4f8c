"""Copies files from one node to another by way of the operator, for what a command can do before it returns."""

import contextlib
from collections.abc import Sequence

from ..agent.sync import copies, outputs
from ..agent.sync.outputs import Found
from ..nodes.agent import Agent
from ..reporting import Progress, Report


async def relay(source: Agent, root: str, listed: Sequence[Found], target: Agent, folder: str, report: Report) -> None:
    """Copy the `listed` files below `root` into `folder`, which is emptied first."""
    total, done = sum(file.size for file in listed), 0
    await target.call(copies.discard, folder)
    async with contextlib.aclosing(source.stream(outputs.read, root, copies.parts(listed))) as batches:
        async for batch in batches:
            await target.call(copies.append, folder, [listed[number].path for number, _ in batch.pieces], batch)
            done += len(batch.data)
            report(Progress(f"Copying from {source.node} to {target.node}", done / max(total, 1)))
    await target.call(copies.complete, folder, list(listed))
