"""The keys that start and stop runs. Each asks what it must, then calls what its command calls."""

from collections.abc import Awaitable, Callable

from ...runner.config import Job
from ...runner.errors import ChecksFailed, RankdeckError
from ...runner.jobs import launch
from ...runner.jobs import stop as stopping
from ...runner.runs.merged import Run
from ...runner.runs.prepare import NodesUnreachable
from ...runner.text import plural
from ..screens.dialogs import Choose, Confirm, Problem
from ..screens.ui import Selected
from ..state.work import Work
from .tunnel import offer_tunnel
from .ui import ActionUi


def require_run(ui: ActionUi, selected: Selected) -> Run | None:
    """The selected run. Where there is none, the user is told how to start one."""
    if not selected.run:
        ui.tell("There is no run yet", f"Press {ui.state.keys.shown('start')} to start one.")
    return selected.run


async def start(ui: ActionUi, selected: Selected) -> None:
    await start_job(ui)


async def start_job(ui: ActionUi, name: str | None = None) -> None:
    """Start the job of that name, else the only one, else the one that the user chooses."""
    config = ui.state.cluster.config
    if name is None and len(config.jobs) > 1:
        training = {run.job for run in ui.state.live_runs}
        choices = {
            job.name: "running" if job.name in training else " ".join(job.command) for job in config.jobs.values()
        }
        if not (name := await ui.ask(Choose("Start which job?", choices))):
            return
    job = config.job(name)
    if any(run.job == job.name for run in ui.state.live_runs):
        keys = ui.state.keys
        advice = f"Press {keys.shown('restart')} to restart it, or {keys.shown('stop')} to stop it."
        ui.state.watch(next(run.id for run in ui.state.live_runs if run.job == job.name))
        ui.tell(f"{job.name} is already running", advice, "warning")
        return
    nodes, cluster = _chosen(ui, job), ui.state.cluster
    await _launch(ui, "Starting", job, lambda work, force: launch.start(cluster, job, work.report, nodes, force=force))


async def restart(ui: ActionUi, selected: Selected) -> None:
    if not (run := selected.run):
        ui.tell("There is no run to restart", f"Press {ui.state.keys.shown('start')} to start one.")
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
                ui.state.watch(await attempt(work, force))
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
