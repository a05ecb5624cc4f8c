"""Restarts, resumes and retries runs, both plain and queued ones.

| Verb | Id | Code | Output |
|---|---|---|---|
| `restart` | the same, or a new one if the run has ended | today's | kept, if the id is |
| `resume` | the same | the run's own | kept |
| `retry` | a new one | the run's own | none |

A plain run's own code is not stored, so it always gets today's.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence

from ..agent.model.spec import Label, RunSpec
from ..doctor import guards
from ..errors import ChecksFailed, RankdeckError, UsageError
from ..nodes.cluster import Cluster
from ..reporting import Report
from ..runs.merged import Run, could_train, run_by_id, runs
from ..runs.prepare import job_spec, project_label
from ..runs.spec import new_run_ids
from . import launch, sweep, waiting


async def restart(
    cluster: Cluster, run: Run, report: Report, nodes: Sequence[str] | None = None, force: bool = False
) -> str:
    """Start the next attempt with today's files. `run` trains on until that is ready. Returns the run's id.

    A run that has ended is started anew, under a new id. One that waits keeps its place in the queue.
    """
    spec = await _spec_like(cluster, run, nodes, report)
    run = _require_in_sight(cluster, run)
    label = await _with_todays_code(cluster, run.label)
    (command,) = sweep.commands(spec.command, [label.settings], cluster.config.root)
    spec = dataclasses.replace(spec, command=command, label=label, from_save=run.settings.from_save)
    if not run.waiting and (not run.live or run.state == "stopping"):
        spec = dataclasses.replace(spec, label=dataclasses.replace(label, retry_of=run.id if label.sweep else None))
        await _start(cluster, {run.id: spec}, [run], report, force)
        return spec.id
    guards.refuse_second_restart(run)
    await _start(cluster, {run.id: _next_generation(spec, run)}, [run], report, force, first=not run.waiting)
    if run.waiting:
        await waiting.cancel_generation(cluster, run.settings)
    return run.id


async def resume(
    cluster: Cluster,
    ended: Sequence[Run],
    report: Report,
    nodes: Sequence[str] | None = None,
    args: Sequence[str] = (),
    save: int | None = None,
    first: bool = False,
    force: bool = False,
) -> list[str]:
    """Make each run's next attempt, with `args` appended, from its newest save or from `save`. Returns the ids."""

    def continued(base: RunSpec, run: Run) -> RunSpec:
        spec = _next_generation(base, _require_in_sight(cluster, run))
        if not force:
            guards.refuse_if_overwritten(cluster, run, spec.nodes if not run.label.code else ())
        return dataclasses.replace(spec, command=(*spec.command, *args), args=(*spec.args, *args), from_save=save)

    for run in ended:
        _require_ended(run, "resumed")
        if save is not None and save not in (numbers := [each.number for each in run.saves]):
            fix = f"Choose from: {', '.join(map(str, numbers))}." if numbers else "Only a job with `shared` has saves."
            raise UsageError(f"{run.id} has no save {save}.", fix)
    return await _start_all(cluster, ended, continued, report, nodes, first, force)


async def retry(cluster: Cluster, ended: Sequence[Run], report: Report, first: bool, force: bool) -> list[str]:
    """Run each one's command again as a new run, with the job's present settings. Returns the new ids."""
    ids = iter(new_run_ids(time.time(), len(ended), [run.id for run in runs(cluster)]))

    def repeated(base: RunSpec, run: Run) -> RunSpec:
        return dataclasses.replace(base, id=next(ids), label=dataclasses.replace(base.label, retry_of=run.id))

    for run in ended:
        if not _is_lost(run):
            _require_ended(run, "retried")
    return await _start_all(cluster, ended, repeated, report, None, first, force)


def unsuccessful(members: Sequence[Run], lost_too: bool) -> list[Run]:
    """The runs of a sweep that failed or were stopped, and have not been retried. Raises if there is none."""
    retried = {run.label.retry_of for run in members}
    chosen = [run for run in members if run.state in ("failed", "stopped") or (lost_too and _is_lost(run))]
    if not (chosen := [run for run in chosen if run.id not in retried]):
        raise UsageError("No run of that sweep has failed or been stopped.", f"Name one, such as {members[0].id}.")
    return chosen


def _is_lost(run: Run) -> bool:
    """Whether the run is on a node out of reach, and could be repeated on another."""
    return run.label.spread and run.state == "unknown" and not run.live


def _require_ended(run: Run, verb: str) -> None:
    if run.state == "unknown" and run.unseen:
        raise RankdeckError(
            f"{run.id} cannot be {verb}: {', '.join(run.unseen)} cannot be reached, and may still train it.",
            "`rankdeck status` says why.",
        )
    if run.live or run.waiting:
        raise UsageError(f"{run.id} cannot be {verb}, as it has not ended.", f"`rankdeck stop {run.id}` ends it.")


def _require_in_sight(cluster: Cluster, run: Run) -> Run:
    """`run` as it is now. Raises if nodes that are out of reach may be training it."""
    run = run_by_id(cluster, run.id) or run
    if not run.over and could_train(run.unseen, run.settings):
        raise RankdeckError(
            f"{', '.join(run.unseen)} cannot be reached and may still train, so a restart could train twice.",
            "Try again when they are back; `rankdeck status` says why they are down.",
        )
    return run


async def _spec_like(cluster: Cluster, run: Run, nodes: Sequence[str] | None, report: Report) -> RunSpec:
    """A new run of `run`'s job with its arguments, on `nodes` or else on those that were chosen for it."""
    config, job = cluster.config, cluster.config.job(run.job)
    chosen = tuple(nodes or [node for node in run.settings.chosen if node in config.nodes])
    wanted = chosen or job.nodes
    await cluster.await_first_contact({*wanted, *(node for node in run.nodes if node in config.nodes)})
    online, fewest = [node for node in wanted if cluster.nodes[node].online], 1 if run.label.spread else job.min_nodes
    if fewest and len(wanted) > len(online) >= fewest:
        report(f"Going without {', '.join(node for node in wanted if node not in online)}: unreachable.")
        wanted = tuple(online)
    return dataclasses.replace(await job_spec(cluster, job, wanted, run.settings.args), chosen=chosen)


async def _with_todays_code(cluster: Cluster, label: Label) -> Label:
    today = await project_label(cluster.config, None)
    return dataclasses.replace(label, commit=today.commit, dirty=today.dirty, code=None)


def _next_generation(spec: RunSpec, run: Run) -> RunSpec:
    return dataclasses.replace(
        spec,
        id=run.id,
        created=run.created,
        generation=run.newest.generation + 1,
        first_attempt=run.attempt + 1 if run.attempts or run.settings.elsewhere else 1,
    )


async def _bring_save(cluster: Cluster, run: Run, spec: RunSpec, report: Report, force: bool) -> None:
    """Copy a plain run's save to its first node if none of its nodes holds that. Raises if it cannot be had."""
    save = next((each for each in run.saves if spec.from_save in (None, each.number)), None)
    # Without a save, the checkpoints are usually with rank 0.
    holders = [seen for seen in run.trained if seen.record.node in (save.holders if save else run.members[:1])]
    if not holders or any(seen.via in spec.names[: None if save else 1] for seen in holders) or (run.live and not save):
        return
    source = next((seen for seen in holders if seen.reachable), None)
    if run.live or not (save and source):
        if force:
            return
        why = "cannot be reached" if save else "has its checkpoints, and without a save of `shared` they stay there"
        fix = "Pass --force to go on all the same."
        if run.live:
            why, fix = "has its save", f"Stop it. `rankdeck resume {run.id} --nodes ...` then takes the save along."
        raise ChecksFailed(f"{run.id} may begin anew: {holders[0].via} {why}.", fix)
    # Imported late: a plain run's restart should be quick.
    from ..agent.shared import portable
    from ..sync.relay import relay

    guards.refuse_second_run(cluster, cluster.config.job(run.job))
    guards.refuse_shared_clash(cluster, spec)
    giver, taker, roots = cluster.agent(source.via), cluster.agent(spec.names[0]), source.record.shared
    workdir, folder = spec.nodes[0].workdir, f"{spec.nodes[0].workdir}/.rankdeck/save.part"
    described = await giver.call(portable.describe, source.record.workdir, roots, save.number)
    listed = await taker.call(portable.lacking, workdir, roots, described)
    await relay(giver, source.record.workdir, listed, taker, folder, report)
    await taker.call(portable.take_in, workdir, roots, described, folder)


async def _start_all(
    cluster: Cluster,
    ended: Sequence[Run],
    adapted: Callable[[RunSpec, Run], RunSpec],
    report: Report,
    nodes: Sequence[str] | None,
    first: bool,
    force: bool,
) -> list[str]:
    """Start each run's command and code again, as `adapted` changes its spec. Runs that are alike start together."""
    batches: dict[tuple[object, ...], list[Run]] = {}
    for run in ended:
        kind = run.job, run.label.code, run.label.spread, run.settings.chosen, run.newest.after
        batches.setdefault(kind, []).append(run)
    ids = []
    for batch in batches.values():
        base, specs = await _spec_like(cluster, batch[0], nodes, report), {}
        for run in batch:
            label = run.label if run.label.code else await _with_todays_code(cluster, run.label)
            # Today's script may import other things than a frozen one.
            own = dataclasses.replace(base, label=label, imports=None if label.code else base.imports)
            specs[run.id] = adapted(dataclasses.replace(own, command=run.settings.command, args=run.settings.args), run)
        await _start(cluster, specs, batch, report, force, first)
        ids += [spec.id for spec in specs.values()]
    return ids


async def _start(
    cluster: Cluster,
    specs: dict[str, RunSpec],
    earlier: Sequence[Run],
    report: Report,
    force: bool,
    first: bool = False,
) -> None:
    """Start `specs`, which are keyed by the ids of the `earlier` runs. They are queued if those were."""
    job = cluster.config.job(earlier[0].job)
    if not earlier[0].settings.queued:
        for run in earlier:
            if continued := specs[run.id].id == run.id:
                await _bring_save(cluster, run, specs[run.id], report, force)
            await launch.perform(cluster, job, specs[run.id], report, force, run if continued else None)
        return
    # Imported late: a plain run's restart should be quick.
    from . import enqueue

    await enqueue.again(cluster, job, list(specs.values()), earlier, report, force, first)
