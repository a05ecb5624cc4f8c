"""A run tied to the terminal: launched, followed, and stopped by Ctrl-C."""

import asyncio
import contextlib
from collections.abc import Sequence

from ...runner.config import Job
from ...runner.jobs.launch import start
from ...runner.jobs.stop import stop
from ...runner.nodes.cluster import Cluster
from ...runner.runs.merged import run_by_id
from ...runner.tasks import cancel
from . import output
from .following import INTERRUPTED, follow, on_interrupt


async def launch(
    cluster: Cluster,
    job: Job,
    nodes: Sequence[str] | None = None,
    args: Sequence[str] = (),
    force: bool = False,
    detach: bool = False,
) -> int:
    """Returns the exit status."""
    starting = asyncio.create_task(start(cluster, job, output.report, nodes, args, force))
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
        if detach and not presses[0].is_set():
            output.data(run_id)
            return 0
        following = asyncio.create_task(follow(cluster, run_id))
        stopping = asyncio.create_task(_stop_on(presses, cluster, run_id))
        try:
            await asyncio.wait([following, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not presses[0].is_set():
                return following.result()
            if await stopping:
                # Ctrl-C also ends the rest of a pipeline.
                with contextlib.suppress(output.Unwritable):
                    await following
            return INTERRUPTED
        except output.Unwritable:
            output.note(f"Left {job.name} as it is. `rankdeck attach {job.name}` follows it again.")
            raise
        finally:
            await cancel([following, stopping])


async def _stop_on(presses: Sequence[asyncio.Event], cluster: Cluster, run_id: str) -> bool:
    """The first Ctrl-C stops and the second kills. False where a third gave up waiting."""
    await presses[0].wait()
    for now, next_press in ((False, presses[1]), (True, presses[2])):
        if not (run := run_by_id(cluster, run_id)):
            break
        output.note("Killing." if now else f"Stopping within {run.settings.stop_grace:g} s. Ctrl-C again kills.")
        stopping, pressed = (
            asyncio.create_task(stop(cluster, run, output.report, now)),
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
