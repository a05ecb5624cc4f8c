"""The keys that start and stop runs. Each asks what it must, then calls what its command calls."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from ..runner.config import Job
from ..runner.errors import ChecksFailed, RankdeckError
from ..runner.jobs import launch, stop
from ..runner.runs.merged import Run
from ..runner.runs.prepare import NodesUnreachable
from ..runner.text import plural
from .screens.dialogs import Choose, Confirm, Problem
from .work import Work

if TYPE_CHECKING:
    from .app import RankdeckApp

_STARTING, _RESTARTING = "Starting", "Restarting"


class Controls:
    def __init__(self, app: "RankdeckApp") -> None:
        self._app, self._deck = app, app.deck

    def launches(self) -> list[Work]:
        return [
            work
            for work in self._app.works
            if work.title in (f"{_STARTING} {work.subject}", f"{_RESTARTING} {work.subject}")
        ]

    async def start(self, name: str | None = None) -> None:
        config = self._deck.cluster.config
        if name is None and len(config.jobs) > 1:
            training = {run.job for run in self._deck.live_runs}
            choices = {
                job.name: "running" if job.name in training else " ".join(job.command) for job in config.jobs.values()
            }
            if not (name := await self._app.ask(Choose("Start which job?", choices))):
                return
        job = config.job(name)
        if any(run.job == job.name for run in self._deck.live_runs):
            keys = self._app.keys
            advice = f"Press {keys.shown('restart')} to restart it, or {keys.shown('stop')} to stop it."
            self._deck.watch(next(run.id for run in self._deck.live_runs if run.job == job.name))
            self._app.tell(f"{job.name} is already running", advice, "warning")
            return
        nodes, cluster = self._chosen(job), self._deck.cluster
        await self._launch(
            _STARTING, job, lambda work, force: launch.start(cluster, job, work.report, nodes, force=force)
        )

    async def restart(self, run: Run | None) -> None:
        if not run:
            self._app.tell("There is no run to restart", f"Press {self._app.keys.shown('start')} to start one.")
            return
        cluster = self._deck.cluster
        job = cluster.config.job(run.job)
        # The run's own choice of nodes holds, unless it was made here and has been undone.
        nodes = self._chosen(job) or (job.nodes if run.job in self._deck.narrowed else None)
        how = "It trains on until the next attempt is ready." if run.live else "It is over, so this is a new run."
        where = f" It will use {', '.join(nodes)}." if nodes else ""
        if await self._app.ask(Confirm(f"Restart {run.job}?", how + where, "Restart")):
            await self._launch(
                _RESTARTING, job, lambda work, force: launch.restart(cluster, run, work.report, nodes, force)
            )

    async def stop(self, run: Run | None, now: bool) -> None:
        verb = "Kill" if now else "Stop"
        if not run or (run.over and not run.live):
            if launches := self.launches():
                if await self._app.ask(Confirm("Cancel the launch?", "Nothing is left on the nodes.", verb)):
                    launches[-1].cancel()
            else:
                self._app.tell(f"Nothing to {verb.lower()}", f"{run.job} has {run.state}." if run else "No run.")
            return
        ranks = f"{plural(len(run.ranks), 'rank')} on {plural(len(run.nodes), 'node')}"
        how = "end at once, without saving." if now else f"get {run.settings.stop_grace:g} s to save and exit."
        if await self._app.ask(Confirm(f"{verb} {run.job}?", f"{ranks} {how}", verb, dangerous=True)):
            for work in self.launches():
                if work.subject == run.job:
                    work.cancel()
            title = f"{'Killing' if now else 'Stopping'} {run.job}"
            with self._app.working(title, run.job) as work:
                await stop.stop(self._deck.cluster, run, work.report, now)

    def _chosen(self, job: Job) -> tuple[str, ...] | None:
        """None where no node of the job is left out."""
        nodes = tuple(node for node in job.nodes if node not in self._deck.left_out)
        if not nodes:
            key = self._app.keys.shown("leave_out")
            raise RankdeckError(f"Every node of {job.name} is left out.", f"{key} on a node takes it back.")
        return None if nodes == job.nodes else nodes

    async def _launch(self, verb: str, job: Job, attempt: Callable[[Work, bool], Awaitable[str]]) -> None:
        if any(work.subject == job.name for work in self.launches()):
            self._app.tell(f"{job.name} is being launched already", "", "warning")
            return
        narrowed = bool(self._chosen(job))
        for force in (False, True):
            try:
                with self._app.working(f"{verb} {job.name}", job.name) as work:
                    self._deck.launch_findings = work.findings
                    self._deck.watch(await attempt(work, force))
                    (self._deck.narrowed.add if narrowed else self._deck.narrowed.discard)(job.name)
                    if work.notes:
                        self._app.tell("\n".join(work.notes[-3:]))
                    return
            except RankdeckError as error:
                self._deck.launch_findings = [*error.findings, *work.findings]
                self._app.bell()
                forceable = not force and isinstance(error, ChecksFailed)
                problem = Problem(f"{verb} {job.name}", self._in_keys(error), forceable)
                if not await self._app.ask(problem):
                    return

    def _in_keys(self, error: RankdeckError) -> RankdeckError:
        """`error`, with keys in place of the command's flags."""
        fix = "" if isinstance(error, ChecksFailed) else error.fix
        if isinstance(error, NodesUnreachable):
            fix = f"{error.advice}\nTo go without a node, select it and press {self._app.keys.shown('leave_out')}."
        return RankdeckError(error.message, fix, error.findings)
