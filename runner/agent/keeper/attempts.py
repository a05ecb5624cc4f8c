"""Carries out on this node what the consensus decides: prepares, starts and ends one attempt after another."""

import asyncio
from collections.abc import Callable

from .. import ports
from ..layout import place
from ..record import IncidentKind, Phase
from ..spec import RunSpec
from ..wire import Refusal
from . import handover
from .clock import uptime
from .consensus import Consensus
from .crew import Crew
from .processes import background
from .site import Failure, Site

FAILURE_GRACE = 5.0
"""After a failure no joint checkpoint is possible, so ranks get at most this much of `stop_grace`."""
SETTLE = 1.0
"""Seconds for the other ranks to say how a failure looked to them."""
QUICK_FAILURE = 60.0
MAX_BACKOFF = 30.0
_PORT_PATIENCE = 5.0


class Attempts:
    def __init__(
        self,
        site: Site,
        spec: RunSpec,
        consensus: Consensus,
        notice: Callable[[IncidentKind, str], None],
        ended: Callable[[Crew], None],
    ) -> None:
        self.spec = spec
        self.phase: Phase = "preparing"
        self.crew: Crew | None = None
        self.staged: str | None = None
        self.grace = spec.stop_grace
        self.started_at = uptime()
        self._site, self._consensus, self._notice, self._ended = site, consensus, notice, ended
        self._progress = asyncio.Event()
        self._port: ports.Reservation | None = None
        self._sources: dict[str, tuple[int, int]] | None = None
        self._quick_failures = 0

    def nudge(self) -> None:
        """Something has changed that the next move may depend on."""
        self._progress.set()

    async def run(self) -> None:
        """Returns when the run is over and nothing of it is left here."""
        consensus, first = self._consensus, True
        while await self._until(lambda: not consensus.cut_off):
            self.crew = crew = Crew(self._site, self.spec)
            crew.prepare()
            try:
                if await (self._await_go(crew) if first else self._back_off(crew)):
                    await self._train(crew)
            finally:
                await self._end(crew)
            first = False

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._site.changed()

    async def _until(self, condition: Callable[[], object]) -> bool:
        """False if the run is over first."""
        while not self._consensus.stance.outcome and not condition():
            self._progress.clear()
            await self._progress.wait()
        return not self._consensus.stance.outcome

    async def _await_go(self, crew: Crew) -> bool:
        spec, consensus = self.spec, self._consensus
        if not await self._until(lambda: self.spec.nodes[0].address):
            return False
        crew.check_network(self.spec)
        # On a restart, a fixed port is still the old attempt's.
        if self._site.node == spec.names[0] and not (spec.port and spec.generation > 1):
            await self._reserve_port()
        if await self._until(lambda: crew.ready):
            self._enter("ready")
        await self._until(lambda: consensus.stance.first_attempt)
        if not consensus.stance.first_attempt:
            return False
        self._enter("starting")
        if spec.generation > 1:
            await handover.end_predecessors(self._site.folder, spec)
        if self.staged and not consensus.stance.outcome:
            from ..sync.commit import commit

            try:
                await asyncio.to_thread(commit, spec.node(self._site.node).workdir, self.staged)
            except (OSError, Refusal) as error:
                self._site.failed(Failure("launch", f"the edited files could not be moved in: {error}"))
        return not consensus.stance.outcome

    async def _back_off(self, crew: Crew) -> bool:
        quick = uptime() - self.started_at < QUICK_FAILURE
        self._quick_failures = self._quick_failures + 1 if quick else 0
        resume = uptime() + min(MAX_BACKOFF, 0.5 * 2 ** min(self._quick_failures, 10))
        return await self._until(lambda: crew.ready and uptime() >= resume)

    async def _train(self, crew: Crew) -> None:
        consensus, site = self._consensus, self._site
        before = consensus.stance.attempt
        consensus.set_ready(True)
        site.changed()
        if not await self._until(lambda: consensus.stance.attempt > before):
            return
        self.started_at = uptime()
        self._enter("starting")
        stance = consensus.stance
        site.log.attempt = stance.attempt
        if stance.members[0] == site.node and (port := await self._reserve_port()):
            port.hand_over()
            consensus.offer_port(port.port)
            site.changed()
        await self._until(lambda: consensus.port or not consensus.stance.in_attempt)
        if consensus.port:
            if stance.attempt > 1 and stance.members[0] == site.node:
                site.log.note(f"attempt {stance.attempt} starts on {', '.join(stance.members)}")
            crew.start(
                self.spec, place(self.spec, site.node, stance.members, stance.attempt, consensus.port), consensus.port
            )
            self._enter("running")
            # On the side: with a data set in the folder it may take minutes, which a stop must not wait for.
            comparing = background(self._compare_sources())
            await self._until(lambda: not consensus.stance.in_attempt)
            comparing.cancel()

    async def _compare_sources(self) -> None:
        if not self.spec.restarts:
            return
        stamps = await asyncio.to_thread(handover.source_stamps, self.spec.node(self._site.node).workdir)
        self._sources = launched = stamps if self._sources is None else self._sources
        if changed := sorted(name for name in launched if stamps.get(name) != launched[name]):
            self._notice("code-changed", f"this attempt runs other code than the first did: {', '.join(changed[:5])}")

    async def _reserve_port(self) -> ports.Reservation | None:
        deadline = uptime() + _PORT_PATIENCE
        # Another operator's probe may hold a fixed port for a moment.
        while not self._port and not self._consensus.stance.outcome:
            self._port = ports.reserve(self.spec.port)
            if not self._port and uptime() > deadline:
                port = self.spec.port or ports.FIRST_PORT
                detail = f"bind to port {port}: EADDRINUSE, address already in use"
                self._site.failed(Failure("launch", f"the rendezvous port {port} is in use", detail))
                break
            if not self._port:
                await asyncio.sleep(0.05)
        return self._port

    async def _end(self, crew: Crew) -> None:
        stance = self._consensus.stance
        if stance.first_attempt:
            self._enter("ending")
        failed = stance.verdict == "failed" and stance.outcome != "stopped"
        await crew.end(min(self.grace, FAILURE_GRACE) if failed else self.grace, SETTLE * failed)
        if self._port:
            self._port.release()
        self._ended(crew)
        self._port = self.crew = None
        self._enter("waiting" if stance.first_attempt else "preparing")
