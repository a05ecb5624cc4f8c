"""For a job without `shared`: keeps track of the checkpoints that each node writes, and warns if they are uneven."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from pathlib import Path

from ..base import codec
from ..model.spec import RunSpec
from ..shared import unshared
from .context import KeeperContext

_LOOK_INTERVAL = 2.0


class CheckpointWatch:
    """`by_node` has this node's own checkpoints, and the peers' from their heartbeats."""

    def __init__(self, context: KeeperContext, spec: RunSpec) -> None:
        self._context, self._job = context, spec.job
        self._workdir = Path(spec.node(context.node).workdir)
        self._memory = context.folder.path.parents[1] / f"checkpoints.{spec.job}.{context.node}.json"
        self._is_needed = len(spec.nodes) > 1 and not spec.shared
        self._since = float("inf")
        self._warned = False
        self.by_node = {context.node: unshared.recall(self._memory, self._workdir) if self._is_needed else {}}

    async def follow(self) -> None:
        """Look for new checkpoints for as long as the ranks train. Runs until it is cancelled."""
        # File times come from a coarser clock.
        self._since = min(self._since, time.time() - 0.02)
        while self._is_needed:
            began = time.monotonic()
            await self.look()
            await asyncio.sleep(max(_LOOK_INTERVAL, 100 * (time.monotonic() - began)))

    async def look(self) -> None:
        if self._is_needed:
            self.by_node[self._context.node] = await asyncio.to_thread(self._look, self.by_node[self._context.node])

    def _look(self, known: unshared.Kinds) -> unshared.Kinds:
        kinds = unshared.written(self._workdir, self._since, known)
        if kinds != known:
            with contextlib.suppress(OSError):
                self._memory.write_bytes(codec.dumps(kinds))
        return kinds

    def warn(self, members: Collection[str]) -> None:
        """Say, once, if `members` are about to start from different checkpoints."""
        if self._warned or not all(member in self.by_node for member in members):
            return
        if notice := unshared.warning(self._job, self.by_node, members):
            self._warned = True
            self._context.notify(notice)
