"""A run or a sweep tied to the terminal: launched, followed, and stopped by Ctrl-C."""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from typing import Any

from ...runner.jobs.stop import stop_all
from ...runner.nodes.cluster import Cluster
from ...runner.runs.merged import Run, runs
from ...runner.tasks import cancel
from . import output
from .following import INTERRUPTED, await_outcomes, follow, on_interrupt, print_json


async def launch(cluster: Cluster, start: Coroutine[Any, Any, str], detach: bool = False, json: bool = False) -> int:
    """`start` gives the id of a run or a sweep. Returns the exit status."""
    starting = asyncio.create_task(start)
    presses = [asyncio.Event() for _ in range(3)]

    def interrupted() -> None:
        next((press for press in presses if not press.is_set()), presses[-1]).set()
        starting.cancel()

    with on_interrupt(interrupted):
        await asyncio.wait([starting])
        if starting.cancelled():
            output.note("Cancelled; nothing was started.")
            return INTERRUPTED
        run_id = starting.result()
        members = _members(cluster, run_id)
        if detach and not presses[0].is_set():
            if json:
                await print_json(cluster, members)
            else:
                output.data(run_id)
            return 0
        is_brief = json or (members and members[0].label.sweep)
        watching = await_outcomes(cluster, members) if is_brief else follow(cluster, run_id)
        following = asyncio.create_task(watching)
        stopping = asyncio.create_task(_stop_on(presses, cluster, run_id))
        try:
            await asyncio.wait([following, stopping], return_when=asyncio.FIRST_COMPLETED)
            if presses[0].is_set() and await stopping:
                # Ctrl-C also ends the rest of a pipeline.
                with contextlib.suppress(output.Unwritable):
                    await following
            if json:
                await print_json(cluster, members)
            return INTERRUPTED if presses[0].is_set() else following.result()
        except output.Unwritable:
            output.note(f"Left the run as it is. `rankdeck attach {run_id}` follows it again.")
            raise
        finally:
            await cancel([following, stopping])


def _members(cluster: Cluster, name: str) -> list[Run]:
    return [run for run in reversed(runs(cluster)) if name in (run.id, run.label.sweep)]


async def _stop_on(presses: Sequence[asyncio.Event], cluster: Cluster, run_id: str) -> bool:
    """The first Ctrl-C stops and the second kills. False where a third gave up waiting."""
    await presses[0].wait()
    for now, next_press in ((False, presses[1]), (True, presses[2])):
        if not (chosen := _members(cluster, run_id)):
            break
        output.note("Killing." if now else f"Stopping within {chosen[0].settings.stop_grace:g} s. Ctrl-C again kills.")
        stopping, pressed = (
            asyncio.create_task(stop_all(cluster, chosen, output.report, now)),
            asyncio.create_task(next_press.wait()),
        )
        try:
            await asyncio.wait([stopping, pressed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel([stopping, pressed])
        if not stopping.cancelled():
            stopping.result()
            return True
    return False
