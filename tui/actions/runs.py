"""The keys that start and stop runs. Each asks what it must, then calls what its command calls."""

import shlex
from collections.abc import Awaitable, Callable, Sequence

from ...runner.config import Job
from ...runner.errors import ChecksFailed, RankdeckError
from ...runner.jobs import enqueue, launch, sweep
from ...runner.jobs import stop as stopping
from ...runner.runs.merged import Run, run_by_id
from ...runner.runs.prepare import NodesUnreachable
from ...runner.text import plural
from ..screens.dialogs import Choose, Confirm, Form, Problem
from ..screens.ui import Selected
from ..state.work import Work
from . import queue
from .tunnel import offer_tunnel
from .ui import ActionUi

_FIELDS = {
    "Arguments for the script": "--epochs 5",
    "Sweep: a run for each combination": "lr=1e-4,3e-4 seed=1,2",
    "Name": "wider layers",
    "Only after this run has succeeded": "the end of its id",
}
_WAYS = {
    "now": "Start at once, in the workdir",
    "queue": "Freeze the code; wait for all the nodes' GPUs",
    "spread": "Freeze the code; wait for any one GPU",
    "first": "As `queue`, but ahead of the runs that wait",
}


def require_run(ui: ActionUi, selected: Selected) -> Run | None:
    """The selected run. Where there is none, the user is told how to start one."""
    if not selected.run:
        ui.tell("There is no run yet", f"Press {ui.state.keys.shown('start')} to start one.")
    return selected.run


async def start(ui: ActionUi, selected: Selected) -> None:
    await start_job(ui)


async def _choose_job(ui: ActionUi, name: str | None = None) -> Job | None:
    """The job of that name, else the only one, else the one that the user chooses."""
    config = ui.state.cluster.config
    if name is None and len(config.jobs) > 1:
        training = {run.job for run in ui.state.live_runs}
        choices = {
            job.name: "running" if job.name in training else "has a mistake" if job.mistake else " ".join(job.command)
            for job in config.jobs.values()
        }
        if not (name := await ui.ask(Choose("Start which job?", choices))):
            return None
    return config.job(name)


async def start_job(ui: ActionUi, name: str | None = None) -> None:
    if job := await _choose_job(ui, name):
        await _start_now(ui, job)


async def _start_now(ui: ActionUi, job: Job, args: Sequence[str] = (), name: str | None = None) -> None:
    if live := [run for run in ui.state.live_runs if run.job == job.name and not run.settings.queued]:
        again, end, another = map(ui.state.keys.shown, ("restart", "stop", "start_with"))
        advice = f"Press {again} to restart it, {end} to stop it, or {another} to queue another."
        ui.state.watch(live[0].id)
        ui.tell(f"{job.name} is already running", advice, "warning")
        return
    nodes, cluster = _chosen(ui, job), ui.state.cluster
    await _launch(
        ui, "Starting", job, lambda work, force: launch.start(cluster, job, work.report, nodes, args, force, name)
    )


async def start_with(ui: ActionUi, selected: Selected) -> None:
    """Ask for arguments, a name and a sweep; then start the job, or queue it."""
    if not (job := await _choose_job(ui)):
        return
    if not (typed := await ui.ask(Form(f"Start {job.name}", _FIELDS, ui.state.last_form))):
        return
    ui.state.last_form = typed
    try:
        args, axes = shlex.split(typed[0]), tuple(shlex.split(typed[1]))
    except ValueError as error:
        raise RankdeckError(f"{error}.", "Quote the text as in a shell.") from None
    name, after, count = typed[2].strip() or None, typed[3].strip() or None, len(sweep.combinations(axes))
    ways = {way: text for way, text in _WAYS.items() if way != "now" or not (axes or after)}
    if not (way := await ui.ask(Choose(f"Start {plural(count, 'run')} how?", ways))):
        return
    if way == "now":
        await _start_now(ui, job, args, name)
        return
    options = enqueue.QueueOptions(name, axes, spread=way == "spread", first=way == "first", after=after)
    nodes, cluster = _chosen(ui, job), ui.state.cluster
    await _launch(
        ui, "Queueing", job, lambda work, force: enqueue.enqueue(cluster, job, work.report, options, nodes, args, force)
    )


async def keep_warm(ui: ActionUi) -> None:
    """Keep a waiting Python ready for the job that last ran, else the first."""

    def wanted() -> tuple[Job, list[str]] | None:
        jobs = {name: job for name, job in ui.state.cluster.config.jobs.items() if not job.mistake}
        name = next((name for name in (*(run.job for run in ui.state.runs), *jobs) if name in jobs), None)
        return (jobs[name], [node for node in jobs[name].nodes if node not in ui.state.left_out]) if name else None

    await ui.state.cluster.await_first_contact(timeout=3)
    await ui.state.warm.run(wanted)


async def restart(ui: ActionUi, selected: Selected) -> None:
    if not (run := selected.run):
        ui.tell("There is no run to restart", f"Press {ui.state.keys.shown('start')} to start one.")
        return
    if run.settings.queued and run.over:
        await queue.retry(ui, selected)
        return
    cluster = ui.state.cluster
    job = cluster.config.job(run.job)
    # The run's own choice of nodes holds, unless it was made here and has been undone.
    nodes = _chosen(ui, job) or (job.nodes if run.job in ui.state.narrowed else None)
    how = "It trains on until the next attempt is ready." if run.live else "It is over, so this is a new run."
    where = f" It will use {', '.join(nodes)}." if nodes else ""
    if await ui.ask(Confirm(f"Restart {run.job}?", how + where, "Restart")):
        await _launch(
            ui, "Restarting", job, lambda work, force: launch.restart(cluster, run, work.report, nodes, force)
        )


async def stop(ui: ActionUi, selected: Selected, now: bool = False) -> None:
    run = selected.run
    verb = "Kill" if now else "Stop"
    if len(selected.all_runs) > 1 or (run and run.waiting):
        await _stop_all(ui, [run for run in selected.all_runs if run.live or not run.over], verb, now)
        return
    if not run or (run.over and not run.live):
        if launches := ui.state.launches:
            if await ui.ask(Confirm("Cancel the launch?", "Nothing is left on the nodes.", verb)):
                launches[-1].cancel()
        else:
            ui.tell(f"Nothing to {verb.lower()}", f"{run.job} has {run.state}." if run else "No run.")
        return
    ranks = f"{plural(len(run.ranks), 'rank')} on {plural(len(run.nodes), 'node')}"
    how = "end at once, without saving." if now else f"get {run.settings.stop_grace:g} s to save and exit."
    if await ui.ask(Confirm(f"{verb} {run.job}?", f"{ranks} {how}", verb, dangerous=True)):
        for work in ui.state.launches:
            if work.subject == run.job:
                work.cancel()
        title = f"{'Killing' if now else 'Stopping'} {run.job}"
        with ui.working(title, run.job) as work:
            await stopping.stop(ui.state.cluster, run, work.report, now)


async def _stop_all(ui: ActionUi, chosen: Sequence[Run], verb: str, now: bool) -> None:
    waiting = sum(run.state == "queued" for run in chosen)
    text = f"Training: {len(chosen) - waiting}. Waiting in the queue: {waiting}."
    if not chosen:
        ui.tell(f"Nothing to {verb.lower()}", "These runs have ended.")
    elif await ui.ask(Confirm(f"{verb} {plural(len(chosen), 'run')}?", text, verb, dangerous=True)):
        with ui.working(f"Stopping {plural(len(chosen), 'run')}") as work:
            await stopping.stop_all(ui.state.cluster, chosen, work.report, now)


def _chosen(ui: ActionUi, job: Job) -> tuple[str, ...] | None:
    """The job's nodes without those that the user has left out. None if none is left out."""
    nodes = tuple(node for node in job.nodes if node not in ui.state.left_out)
    if not nodes:
        key = ui.state.keys.shown("leave_out")
        raise RankdeckError(f"Every node of {job.name} is left out.", f"{key} on a node takes it back.")
    return None if nodes == job.nodes else nodes


async def _launch(ui: ActionUi, verb: str, job: Job, attempt: Callable[[Work, bool], Awaitable[str]]) -> None:
    if any(work.subject == job.name for work in ui.state.launches):
        ui.tell(f"{job.name} is being launched already", "", "warning")
        return
    narrowed = bool(_chosen(ui, job))
    for force in (False, True):
        try:
            with ui.working(f"{verb} {job.name}", job.name) as work:
                work.is_launch = True
                ui.state.launch_findings = work.findings
                started = run_by_id(ui.state.cluster, run_id := await attempt(work, force))
                # A run that has to wait does not take the place of one that trains.
                ui.state.watch(None if started and started.waiting else run_id)
                (ui.state.narrowed.add if narrowed else ui.state.narrowed.discard)(job.name)
                if work.notes:
                    ui.tell("\n".join(work.notes[-3:]))
                return
        except RankdeckError as error:
            ui.state.launch_findings = [*error.findings, *work.findings]
            ui.bell()
            if await offer_tunnel(ui, error.findings):
                await _launch(ui, verb, job, attempt)
                return
            forceable = not force and isinstance(error, ChecksFailed)
            problem = Problem(f"{verb} {job.name}", _in_keys(ui, error), forceable)
            if not await ui.ask(problem):
                return


def _in_keys(ui: ActionUi, error: RankdeckError) -> RankdeckError:
    """`error`, with keys in place of the command's flags."""
    fix = "" if isinstance(error, ChecksFailed) else error.fix
    if isinstance(error, NodesUnreachable):
        fix = f"{error.advice}\nTo go without a node, select it and press {ui.state.keys.shown('leave_out')}."
    return RankdeckError(error.message, fix, error.findings)
