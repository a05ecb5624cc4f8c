"""Puts runs in the nodes' queues: a new one, a sweep, or earlier ones again."""

import dataclasses
from collections.abc import Sequence

from ..agent.model.spec import RunSpec
from ..agent.sync import run_folders
from ..config import Job
from ..doctor import guards
from ..errors import RankdeckError, UsageError
from ..nodes.cluster import Cluster
from ..reporting import Progress, Report
from ..runs.lookup import find_run, find_runs, gather_runs
from ..runs.merged import Run, runs, waiting_runs
from ..runs.prepare import job_spec, project_label
from ..runs.spec import new_run_ids
from ..sync import freeze, push
from ..tasks import gather_or_cancel
from ..text import plural
from . import sweep
from .tickets import Submission, Turn


@dataclasses.dataclass(frozen=True)
class QueueOptions:
    """`sweep` holds texts such as `lr=1e-4,3e-4`. `after` names a run or a sweep, and `origin` a run."""

    name: str | None = None
    sweep: tuple[str, ...] = ()
    spread: bool = False
    at_once: int | None = None
    first: bool = False
    after: str | None = None
    origin: str | None = None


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
    if options.after is not None:
        await gather_runs(cluster)
    after = [] if options.after is None else find_runs(cluster, options.after)
    origins = [await _origin(cluster, options.origin, force)] if options.origin is not None else []
    turn = Turn(options.first, _unfinished([*after, *origins]), await _with_files(cluster, origins, whole=True))
    sweep_id, *ids = new_run_ids(base.created, 1 + len(combinations), [run.id for run in runs(cluster)])
    label = dataclasses.replace(
        await project_label(cluster.config, options.name),
        spread=options.spread,
        origin=origins[0].id if origins else None,
        sweep=f"sweep-{sweep_id}" if options.sweep else None,
        at_once=options.at_once,
    )
    commands = sweep.commands(base.command, combinations, cluster.config.root)
    specs = [
        dataclasses.replace(base, id=run, command=command, label=dataclasses.replace(label, settings=settings))
        for run, settings, command in zip(ids, combinations, commands, strict=True)
    ]
    await _submit(cluster, job, specs, turn, report, force)
    what = f"{plural(len(specs), 'run')} are" if len(specs) > 1 else "it is"
    where = f"any {'GPU' if any(node.gpus for node in base.nodes) else 'one'} of " if options.spread else ""
    report(f"{job.name} ({label.sweep or ids[0]}): {what} queued for {where}{', '.join(base.names)}")
    return label.sweep or ids[0]


async def again(
    cluster: Cluster,
    job: Job,
    specs: Sequence[RunSpec],
    earlier: Sequence[Run],
    report: Report,
    force: bool,
    first: bool,
) -> None:
    """Queue `specs`, which repeat the `earlier` runs or are their next generation."""
    _refuse_too_many(cluster, len(specs))
    continued = [run for run, spec in zip(earlier, specs, strict=True) if spec.id == run.id]
    trained = {run.id for run in continued if run.trained}
    origin_ids = {spec.label.origin for spec in specs if spec.id not in trained}
    origins = [await _origin(cluster, origin, force) for origin in origin_ids if origin]
    waiting = next((run.waiting for run in continued if run.waiting), None)
    after = [run for run in runs(cluster) if waiting and run.id in waiting.after]
    after += _going_on(cluster, earlier[0].newest.after)
    sources = (*await _with_files(cluster, origins, whole=True), *await _with_files(cluster, continued, whole=False))
    turn = Turn(first, _unfinished([*after, *origins]), sources, waiting.order if waiting else None)
    await _submit(cluster, job, specs, turn, report, force)
    what = f"({specs[0].id}) is" if len(specs) == 1 else f"has {len(specs)} runs"
    report(f"{job.name} {what} queued again")


async def _submit(
    cluster: Cluster, job: Job, specs: Sequence[RunSpec], turn: Turn, report: Report, force: bool
) -> None:
    """Check the nodes, bring them the code, and queue `specs`. Those that name no frozen code get today's."""
    model = specs[0]
    submission = Submission(cluster, job, report, force, model, turn)
    if code := model.label.code:
        await submission.check(None)
        await freeze.bring(cluster, job, code, model.names, model.id, report)
    else:
        project = await push.list_project(cluster.config, job.exclude)
        await submission.check(project.paths)
        code = await freeze.freeze(cluster, job, project, model.names, model.id, report)
    await submission.send(
        [dataclasses.replace(spec, label=dataclasses.replace(spec.label, code=code)) for spec in specs]
    )


def _refuse_too_many(cluster: Cluster, more: int) -> None:
    if (waiting := len(waiting_runs(cluster))) + more > sweep.MOST_RUNS:
        raise UsageError(
            f"{plural(waiting, 'run')} wait already, and the limit is {sweep.MOST_RUNS:,}.", "Wait, or stop some."
        )


async def _origin(cluster: Cluster, name: str, force: bool) -> Run:
    await gather_runs(cluster)
    run = find_run(cluster, name)
    if not force:
        guards.refuse_if_overwritten(cluster, run)
    return run


def _going_on(cluster: Cluster, ids: Sequence[str]) -> list[Run]:
    """Those of the runs `ids`, and of their retries, that have not ended."""
    repeats = set(ids)
    for run in reversed(runs(cluster)):
        if run.label.retry_of in repeats:
            repeats.add(run.id)
    return [run for run in runs(cluster) if run.id in repeats and (run.live or run.waiting)]


def _unfinished(earlier: Sequence[Run]) -> tuple[Run, ...]:
    """The `earlier` runs that have not ended. Raises if one has ended badly, as its follower would never start."""
    retried = {run.label.retry_of for run in earlier}
    for run in earlier:
        if run.over and run.state != "succeeded" and run.id not in retried:
            ended = "failed" if run.state == "failed" else "was stopped"
            fix = f"Have it succeed first: `rankdeck resume {run.id}` goes on with it."
            raise RankdeckError(f"{run.id} {ended}, so a run after it would never start.", fix)
    return tuple(run for run in earlier if not run.over)


async def _with_files(cluster: Cluster, sources: Sequence[Run], whole: bool) -> tuple[Run, ...]:
    """Return `sources`, or raise if an ended one's files cannot be had. With `whole`, all its nodes must be up."""
    for run in (run for run in sources if run.over and (run.attempts or run.settings.elsewhere)):
        down = [node for node in run.members if node not in cluster.nodes or not cluster.nodes[node].online]
        has_copy = any(seen.reachable and seen.record.saves for seen in run.holding)
        if down and (whole or (len(down) == len(run.members) and not has_copy)):
            raise RankdeckError(
                f"The output of {run.id} is on {', '.join(down)}, which cannot be reached.",
                "`rankdeck status` says why.",
            )
        # A node that missed the last attempt holds outdated files, and may have set them aside.
        last = (seen for seen in run.trained if seen.record.node in run.attempts[-1].members and seen.reachable)
        folders = {seen.via: seen.record.workdir for seen in last if seen.via in run.own_folders}
        if not all(await gather_or_cancel(cluster.agent(n).call(run_folders.is_made, at) for n, at in folders.items())):
            raise RankdeckError(f"The output of {run.id} was removed.", f"`rankdeck retry {run.id}` makes it anew.")
    return tuple(sources)
