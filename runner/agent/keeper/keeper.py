"""Joins the consensus to the world: heartbeats in and out, the record, and what the local ranks report."""

import asyncio
import dataclasses
import shutil
import socket
from collections.abc import Mapping

from ..record import Incident, IncidentKind, Outcome, Record
from ..spec import RunSpec
from ..store import RunFolder
from . import causes, handover, processes
from .attempts import QUICK_FAILURE, Attempts
from .clock import RunClock, uptime
from .consensus import Consensus
from .crew import Crew
from .journal import Journal
from .lookout import Lookout
from .output import Log
from .peers import Heartbeat, Peers, Seal
from .site import Failure, Site
from .stalls import Pulse

TICK = 0.25
_ANNOUNCE_PATIENCE = 10.0
_SHARED_DETAIL = 3000


class Keeper:
    def __init__(self, folder: RunFolder, record: Record, spec: RunSpec, key: str, secrets: Mapping[str, str]) -> None:
        self.clock = RunClock(spec.created)
        self.journal = Journal(folder, record, self.clock)
        self.consensus = Consensus(spec, record.node, uptime())
        self._log = Log(folder.log, self.clock.now, lambda text: self._notice("log-truncated", text))
        self._site = Site(
            folder,
            record.node,
            bool(record.container),
            secrets,
            self._log,
            self.clock,
            processes.Children(),
            self._failed,
            self.changed,
        )
        self.attempts = Attempts(self._site, spec, self.consensus, self._notice, self._attempt_ended)
        self._peers = Peers(Seal(key, self.consensus.last_heard), self._hear, self._refused)
        self._lookout = Lookout(spec, self.consensus, self.clock)
        self._sent = Heartbeat(0, 0, self.consensus.stance)
        self._interval = min(0.5 if len(spec.nodes) <= 16 else 1.0, spec.node_timeout / 4)
        self._pulses: dict[str, tuple[Pulse, ...]] = {}
        self._first_incident: Incident | None = None
        self._recorded_alerts: set[tuple[int, IncidentKind, str, bool]] = set()
        self._repeats = causes.Repeats()
        self._step_due = self._ended = False
        self._stepped = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        await self._peers.listen(listener)
        ticking = processes.background(self._tick())
        await self.attempts.run()
        launched = self.journal.record.launched
        while launched and self.consensus.announces is None:
            await self._next_step()
        announcing = asyncio.create_task(self._announce())
        await asyncio.wait([announcing], timeout=_ANNOUNCE_PATIENCE)
        self._log.finish()
        shutil.rmtree(self._site.folder.pipes, ignore_errors=True)
        self._ended = True
        self._step()
        # It stays to tell the peers, also one that is only out of hearing for a while.
        while launched and not self.consensus.everyone_knows:
            await self._next_step()
        await announcing
        ticking.cancel()
        self.journal.publish(last=True)

    def introduce(self, spec: RunSpec, now: float) -> None:
        self.clock.catch_up(now)
        self.attempts.spec, me = spec, spec.node(self._site.node)
        self.journal.update(address=me.address, interface=me.interface, keeper_port=me.keeper_port)
        self._peers.dial(node for node in spec.nodes if node is not me)
        self._step(beat=True)

    def go(self, first_attempt: int) -> None:
        self.consensus.go(first_attempt)
        self._step()

    def stop(self, grace: float | None = None, superseded: bool = False) -> None:
        if superseded:
            self.consensus.supersede()
        self.consensus.conclude("stopped")
        if grace is not None:
            self.attempts.grace = min(self.attempts.grace, grace)
            if self.attempts.crew:
                self.attempts.crew.hurry(grace)
        self._step()

    def changed(self) -> None:
        """Take a step soon. Many changes at once cost one step."""
        if not self._step_due:
            self._step_due = True
            asyncio.get_running_loop().call_soon(self._step)

    async def _next_step(self) -> None:
        self._stepped.clear()
        await self._stepped.wait()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            if not self._ended:
                for rank in self.attempts.crew.ranks if self.attempts.crew else ():
                    rank.check()
                self._log.flush()
            self._step(beat=self.clock.now() - self._sent.time >= self._interval - TICK / 2)

    def _hear(self, heartbeat: Heartbeat) -> None:
        peer, mine, crew = heartbeat.stance, self.consensus.stance, self.attempts.crew
        news = peer != self.consensus.peers.get(peer.node) or peer.node not in mine.hears
        self.clock.catch_up(heartbeat.time)
        self.consensus.hear(peer, uptime())
        self._pulses[peer.node] = heartbeat.pulses if peer.voted_like(mine) else ()
        if heartbeat.incident:
            self.journal.add(heartbeat.incident)
        if crew and crew.ranks and peer.voted_like(mine) and (command := heartbeat.daemons.get(mine.node)):
            crew.run_daemon(command)
        if news:
            self.changed()

    def _refused(self, node: str) -> None:
        self.consensus.refused(node)
        self.changed()

    def _notice(self, kind: IncidentKind, text: str) -> None:
        self.journal.add(Incident(kind, self._site.node, self.consensus.stance.attempt, self.clock.now(), text))
        self.changed()

    def _failed(self, failure: Failure) -> None:
        stance = self.consensus.stance
        if stance.outcome == "stopped":
            return
        time = self.clock.now() - max(0, uptime() - (failure.at or uptime()))
        self._record(
            Incident(failure.kind, stance.node, stance.attempt, time, failure.text, failure.rank, failure.detail, True)
        )
        if stance.in_attempt:
            self.consensus.report("failed")
        elif stance.first_attempt and self.attempts.phase != "ending":
            # Between attempts only the launcher can fail, and without one this node cannot go on.
            self.consensus.conclude("failed")
        self.changed()

    def _record(self, incident: Incident) -> None:
        self.journal.add(incident)
        if incident.kind != "exception":
            self._log.note(incident.text)
        shared = self._first_incident
        if not shared or shared.attempt < incident.attempt:
            self._first_incident = dataclasses.replace(incident, detail=incident.detail[-_SHARED_DETAIL:])

    def _step(self, beat: bool = False) -> None:
        self._step_due = False
        consensus, crew = self.consensus, self.attempts.crew
        ranks = crew.ranks if crew else []
        if (pause := self.clock.pause()) and consensus.stance.first_attempt and not self._ended:
            self._notice("slept", f"{self._site.node} {pause}")
        if ranks and all(rank.state.exit_code == 0 for rank in ranks):
            consensus.report("succeeded")
        consensus.advance(uptime())
        if consensus.stance.first_attempt and not self._ended:
            self._look_out()
            consensus.advance(uptime())
        self._update_record()
        self._send(beat)
        self.attempts.nudge()
        self._stepped.set()

    def _look_out(self) -> None:
        stance, crew = self.consensus.stance, self.attempts.crew
        training = crew.ranks if crew and self.attempts.phase == "running" else []
        alerts = self._lookout.look(training, self._pulses)
        self.journal.update(alerts=tuple(alerts))
        if not self.journal.is_open(stance.attempt) or stance.outcome == "stopped":
            return
        for alert in alerts:
            # What was merely amiss when the attempt failed may be why it did.
            incident = dataclasses.replace(alert, kind="lost") if alert.witnesses else alert
            key = incident.attempt, incident.kind, incident.node, incident.fatal
            if (alert.fatal or stance.verdict == "failed") and key not in self._recorded_alerts:
                self._recorded_alerts.add(key)
                self._record(incident)
            if alert.fatal:
                self.consensus.report("failed")

    def _attempt_ended(self, crew: Crew) -> None:
        stance = self.consensus.stance
        if self.journal.is_open(stance.attempt):
            outcome: Outcome | None = (
                "failed" if stance.verdict == "failed" and stance.outcome != "succeeded" else stance.outcome
            )
            ranks = tuple(rank.state for rank in crew.ranks)
            self.journal.update_attempt(ended=self.clock.now(), outcome=outcome, ranks=ranks)
            quick = uptime() - self.attempts.started_at < QUICK_FAILURE
            if not stance.outcome and self._repeats.hopeless(causes.first_cause(self.journal.record), quick):
                self._notice("repeats", f"gave up: the same failure came {causes.MAX_REPEATS} times in a row, at once")
                self.consensus.conclude("failed")
        self._pulses.clear()

    def _update_record(self) -> None:
        stance, crew, journal = self.consensus.stance, self.attempts.crew, self.journal
        if stance.attempt > journal.record.attempt:
            journal.begin_attempt(stance.attempt, stance.members)
        if crew and crew.ranks:
            journal.update_attempt(ranks=tuple(rank.state for rank in crew.ranks))
        phase = self.attempts.phase
        if self._ended:
            phase = "ended"
        elif phase == "waiting" and self.consensus.cut_off:
            phase = "cut-off"
        journal.update(phase=phase, launched=bool(stance.first_attempt), outcome=stance.outcome, hears=stance.hears)
        if self._ended:
            journal.update(alerts=())
        elif crew and crew.torch:
            journal.update(torch=crew.torch)
        journal.publish()

    def _send(self, beat: bool) -> None:
        stance, crew, sent = self.consensus.stance, self.attempts.crew, self._sent
        daemons = {stance.members[host]: command for host, command in crew.daemons.items()} if crew else {}
        if beat or (stance, daemons, self._first_incident) != (sent.stance, sent.daemons, sent.incident):
            pulses = tuple(rank.pulse() for rank in crew.ranks) if crew else ()
            self._sent = Heartbeat(sent.sequence + 1, self.clock.now(), stance, pulses, self._first_incident, daemons)
            self._peers.send(self._sent)

    async def _announce(self) -> None:
        spec, site, record = self.attempts.spec, self._site, self.journal.record
        if spec.on_finish and record.launched and self.consensus.announces:
            problem = await handover.announce(
                spec.on_finish, record, spec.node(site.node), site.secrets, site.folder, site.children
            )
            if problem:
                self._notice("on-finish", problem)
                self._step()
