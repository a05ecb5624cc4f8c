"""Stops a run, and confirms that nothing is left of it."""

import asyncio
from collections.abc import Sequence

from ..agent.keeper import client
from ..errors import RankdeckError
from ..nodes.cluster import Cluster
from ..reporting import Progress, Report
from ..runs.merged import ReportedRecord, Run, could_train, run_by_id, runs
from ..tasks import cancel, on_each
from . import waiting

KILL_TIME = 30.0
"""Seconds allowed beyond the grace. A process stuck in the GPU driver outlasts even SIGKILL."""


async def stop_all(cluster: Cluster, chosen: Sequence[Run], report: Report, now: bool = False) -> None:
    """Stop several runs. Those that wait leave the queue first, so that none takes the place of one that ends."""
    await waiting.cancel(cluster, chosen)
    ids = {run.id for run in chosen if not run.over or run.live}
    unconfirmed = {run.id: run for run in runs(cluster) if run.id in ids and (run.live or run.unseen or not run.over)}
    for error in (await on_each(unconfirmed, lambda run: stop(cluster, unconfirmed[run], report, now))).values():
        if error:
            raise error


async def stop(cluster: Cluster, run: Run, report: Report, now: bool = False) -> None:
    """SIGTERM, the job's `stop_grace` unless `now`, then SIGKILL. Raises unless every node confirms."""
    await waiting.cancel(cluster, [run])
    told: dict[str, asyncio.Task[str | None]] = {}
    changed = asyncio.Event()
    grace = 0 if now else run.settings.stop_grace
    try:
        # Nodes and keepers that come into sight meanwhile are told too.
        with cluster.listening(changed.set):
            while True:
                changed.clear()
                run = run_by_id(cluster, run.id) or run
                for seen in run.reports:
                    if seen.reachable and seen.record.alive and seen.record.folder not in told:
                        told[seen.record.folder] = task = asyncio.create_task(_tell(cluster, seen, grace))
                        task.add_done_callback(lambda _: changed.set())
                awaited = run.unseen and any(node.connecting for node in cluster.nodes.values())
                if not awaited and all(task.done() for task in told.values()):
                    break
                report(Progress(f"{run.job} is saving" if run.saving else f"Stopping {run.job}"))
                await changed.wait()
    finally:
        await cancel(told.values())
    problems = [problem for task in told.values() if (problem := task.result())]
    await cluster.until(lambda: not _is_live(cluster, run.id), 2)
    _confirm(run_by_id(cluster, run.id), problems)


def _is_live(cluster: Cluster, run_id: str) -> bool:
    run = run_by_id(cluster, run_id)
    return bool(run and run.live)


async def _tell(cluster: Cluster, seen: ReportedRecord, grace: float) -> str | None:
    """What went wrong, if anything did."""
    try:
        agent = cluster.agent(seen.via)
        await agent.call(client.stop, cluster.config.name, seen.record.folder, grace, grace + KILL_TIME)
    except RankdeckError as error:
        return error.message
    return None


def _confirm(run: Run | None, problems: list[str]) -> None:
    if run and (run.state == "queued" or run.settings.cancelled):
        if run.state == "queued" or could_train(run.unseen, run.settings):
            raise RankdeckError(
                f"The stop is not final: {', '.join(run.unseen or run.nodes)} may still start {run.id}.",
                "Run `rankdeck stop` again when they are back; `rankdeck status` says why they are down.",
            )
    elif run and run.unseen:
        names = ", ".join(run.unseen)
        if could_train(run.unseen, run.settings) and not run.over:
            raise RankdeckError(
                f"The stop is not final: {names} cannot be reached and may still train.",
                "Run `rankdeck stop` again when they are back; `rankdeck status` says why they are down.",
            )
        raise RankdeckError(
            f"{run.job} is over, but {names} cannot be reached to confirm that nothing is left there.",
            f"It cleans up when it hears of the stop, or by itself within {run.settings.node_timeout:g} s.",
        )
    if problems:
        raise RankdeckError(" ".join(problems), "`rankdeck stop --now` tries again.")
