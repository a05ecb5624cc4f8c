"""Puts runs in the nodes' queues: a new one, a sweep, or ended ones again."""

import dataclasses
import time
from collections.abc import Sequence

from ..agent.sync import frozen
from ..config import Job
from ..errors import RankdeckError, UsageError
from ..nodes.cluster import Cluster
from ..reporting import Progress, Report
from ..runs.merged import Run, find_runs, gather_runs, require_whole_sweep, runs, waiting_runs
from ..runs.prepare import job_spec, project_label
from ..runs.spec import new_run_ids
from ..sync import freeze, push
from ..tasks import gather_or_cancel
from ..text import plural
from . import sweep
from .tickets import Submission, Turn


@dataclasses.dataclass(frozen=True)
class QueueOptions:
    """`sweep` holds texts such as `lr=1e-4,3e-4`. `after` names a run or a sweep."""

    name: str | None = None
    sweep: tuple[str, ...] = ()
    spread: bool = False
    at_once: int | None = None
    first: bool = False
    after: str | None = None


async def enqueue(
    cluster: Cluster,
    job: Job,
    report: Report,
    options: QueueOptions,
    nodes: Sequence[str] | None = None,
    args: Sequence[str] = (),
    force: bool = False,
) -> str:
    """Freeze the project and queue `job`. Returns the id of the run, or of the sweep."""
    combinations = sweep.combinations(options.sweep)
    chosen = () if nodes is None else cluster.config.select(nodes)
    report(Progress("Connecting"))
    base = dataclasses.replace(await job_spec(cluster, job, chosen or job.nodes, args), chosen=chosen)
    _refuse_too_many(cluster, len(combinations))
    turn = Turn(options.first, await _unfinished(cluster, options.after))
    sweep_id, *ids = new_run_ids(base.created, 1 + len(combinations), [run.id for run in runs(cluster)])
    label = dataclasses.replace(await project_label(cluster.config, options.name), spread=options.spread)
    label = dataclasses.replace(label, sweep=f"sweep-{sweep_id}" if options.sweep else None, at_once=options.at_once)
    commands = sweep.commands(base.command, combinations, cluster.config.root)
    specs = [
        dataclasses.replace(
            base,
            id=run,
            command=command,
            label=dataclasses.replace(label, settings=settings),
        )
        for run, settings, command in zip(ids, combinations, commands, strict=True)
    ]
    project = await push.list_project(cluster.config, job.exclude)
    submission = Submission(cluster, job, report, force, specs[0], turn)
    await submission.check(project.paths)
    code = await freeze.freeze(cluster, job, project, base.names, ids[0], report)
    await submission.send(
        [dataclasses.replace(spec, label=dataclasses.replace(spec.label, code=code)) for spec in specs]
    )
    what = f"{plural(len(specs), 'run')} are" if len(specs) > 1 else "it is"
    where = f"any {'GPU' if any(node.gpus for node in base.nodes) else 'one'} of " if options.spread else ""
    report(f"{job.name} ({label.sweep or ids[0]}): {what} queued for {where}{', '.join(base.names)}")
    return label.sweep or ids[0]


async def retry(cluster: Cluster, ended: Sequence[Run], report: Report, first: bool, force: bool) -> list[str]:
    """Queue each run again, with its command and frozen code, and the job's present settings. Returns the new ids."""
    for run in ended:
        if not run.label.code:
            fix = "`rankdeck restart` runs it with today's files. `rankdeck run --queue` freezes the code of a new run."
            raise UsageError(f"{run.id} was not queued, so its code was not frozen.", fix)
        if not run.over:
            raise UsageError(f"{run.id} has not ended.", f"`rankdeck stop {run.id}` ends it.")
    _refuse_too_many(cluster, len(ended))
    ids = new_run_ids(time.time(), len(ended), [run.id for run in runs(cluster)])
    batches: dict[tuple[object, ...], dict[str, Run]] = {}
    for new, run in zip(ids, ended, strict=True):
        batches.setdefault((run.job, run.label.code, run.label.spread, run.settings.chosen), {})[new] = run
    for batch in batches.values():
        await _retry_alike(cluster, batch, report, first, force)
    return ids


async def _retry_alike(cluster: Cluster, batch: dict[str, Run], report: Report, first: bool, force: bool) -> None:
    model = next(iter(batch.values()))
    job, chosen = cluster.config.job(model.job), model.settings.chosen
    nodes = await _nodes_with_code(cluster, model, next(iter(batch)), cluster.config.select(chosen or job.nodes))
    base = await job_spec(cluster, job, nodes)
    specs = [
        dataclasses.replace(
            base,
            id=new,
            command=run.settings.command,
            args=run.settings.args,
            chosen=chosen,
            label=dataclasses.replace(run.label, retry_of=run.id),
            # Today's script may import other things than the frozen one.
            imports=None,
        )
        for new, run in batch.items()
    ]
    submission = Submission(cluster, job, report, force, specs[0], Turn(first))
    await submission.check(None)
    await submission.send(specs)
    report(f"{job.name}: {plural(len(specs), 'run')} queued again")


async def _nodes_with_code(cluster: Cluster, run: Run, new: str, nodes: Sequence[str]) -> Sequence[str]:
    """The nodes for the retry `new`. A spread run goes without those that are down, or that lack its frozen code."""
    await cluster.await_first_contact(nodes)
    online = [node for node in nodes if cluster.nodes[node].online]
    code, workdir = str(run.label.code), cluster.config.workdir
    claims = (cluster.agent(node).call(frozen.claim, workdir(node), code, new) for node in online)
    answers = await gather_or_cancel(claims)
    holders = [node for node, has in zip(online, answers, strict=True) if has]
    if run.label.spread and holders:
        return holders
    if lacking := [node for node in online if node not in holders]:
        raise RankdeckError(
            f"The frozen code of {run.id} is not on {', '.join(lacking)}.", "`rankdeck run --queue` freezes today's."
        )
    return nodes


def worth_retrying(members: Sequence[Run]) -> list[Run]:
    """The runs of a sweep that failed or were stopped, and have not been retried."""
    retried = {run.label.retry_of for run in members}
    return [run for run in members if run.state in ("failed", "stopped") and run.id not in retried]


def _refuse_too_many(cluster: Cluster, more: int) -> None:
    if (waiting := len(waiting_runs(cluster))) + more > sweep.MOST_RUNS:
        raise UsageError(
            f"{plural(waiting, 'run')} wait already, and the limit is {sweep.MOST_RUNS:,}.", "Wait, or stop some."
        )


async def _unfinished(cluster: Cluster, name: str | None) -> tuple[Run, ...]:
    """The runs that `--after` has yet to wait for."""
    if name is None:
        return ()
    await gather_runs(cluster)
    earlier = find_runs(cluster, name)
    require_whole_sweep(cluster, earlier)
    retried = {run.label.retry_of for run in earlier}
    for run in earlier:
        if run.over and run.state != "succeeded" and run.id not in retried:
            ended = "failed" if run.state == "failed" else "was stopped"
            raise RankdeckError(f"{run.id} {ended}, so a run after it would never start.", "Leave --after out.")
    return tuple(run for run in earlier if not run.over)
