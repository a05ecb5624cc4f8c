"""One node's part in a peer group: joins the agreement to the disk, the peers and the keepers that it starts."""

import contextlib
import dataclasses
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..base import ports
from ..base.clock import uptime
from ..base.wire import Refusal
from ..keeper import client
from ..mesh.peers import Peers, Signer
from ..mesh.transport import Transport
from ..model import causes
from ..model.record import Record, Waiting
from ..model.spec import NodeSpec
from . import records, store
from .agreement import SILENCE, Agreement
from .leases import Dealer, Lease, units_of
from .model import Fate, Ledger, PeerGroup, QueueState, Ticket

BEAT = 1.0
_PORTS_PATIENCE = 60.0
_RECORD_PATIENCE = 3.0
"""Seconds in which a keeper whose folder was deleted writes it again."""


@dataclasses.dataclass
class _Hold:
    """The GPUs that a run has here, and the socket for its keeper, from the claim on. `since` is the last progress."""

    lease: Lease
    seat: NodeSpec
    listener: socket.socket
    port: int
    since: float


class Member:
    def __init__(self, group: PeerGroup, node: str, numbers: Iterator[int], changed: Callable[[], None]) -> None:
        self.group, self.node, self._changed = group, node, changed
        self.folder = store.member_folder(group.project, group.id, node)
        self.agreement = Agreement(node, Ledger(), numbers)
        self._others = [peer for peer in group.nodes if peer.name != node]
        self._stored, self._stored_runs = Ledger(), set[str]()
        self._secrets: dict[str, Mapping[str, str]] = {}
        self._logins: dict[str, Mapping[str, str]] = {}
        self._offers: dict[str, NodeSpec] = {}
        self._holds: dict[str, _Hold] = {}
        self._reasons: dict[str, str] = {}
        self._recorded: set[str] = set()
        self._trouble = ""
        self._transport = Transport(node)
        self._peers = Peers(Signer(group.key, [peer.name for peer in self._others], QueueState), self._hear)
        self._connected = False
        self._sent, self._sent_at = QueueState(node), 0.0

    def load(self) -> None:
        """Take up what an earlier queue left on disk."""
        tickets: list[Ticket] = store.read(self.folder / "tickets.json", list[Ticket])
        self._stored = store.read(self.folder / "ledger.json", Ledger)
        self.agreement.tickets = {ticket.spec.id: ticket for ticket in tickets}
        self._stored_runs = set(self.agreement.tickets)
        # A crash may have come between the two files.
        fates = {run: fate for run, fate in self._stored.fates.items() if run in self._stored_runs}
        self.agreement.ledger = dataclasses.replace(self._stored, fates=fates)
        self._stored = self.agreement.stored()
        self.agreement.without_secrets = {ticket.spec.id for ticket in tickets if ticket.secret_names}
        self._recorded = {run for run, fate in fates.items() if fate.outcome}

    def add(self, tickets: Sequence[Ticket], secrets: Mapping[str, str], login: Mapping[str, str]) -> None:
        """Raises OSError, and then nothing was added."""
        known = self.agreement.tickets
        if not known:
            store.write(self.folder / "group.json", self.group)
            store.write(self.folder / "ledger.json", self._stored)
        more = known | {ticket.spec.id: ticket for ticket in tickets}
        store.write(self.folder / "tickets.json", list(more.values()))
        self.agreement.tickets, self._stored_runs = more, set(more)
        self._secrets |= {ticket.spec.id: secrets for ticket in tickets}
        self._logins |= {ticket.spec.id: login for ticket in tickets}

    def resume(self, runs: Sequence[str], secrets: Mapping[str, str]) -> None:
        agreement = self.agreement
        for sweep in {agreement.tickets[run].spec.label.sweep for run in runs if run in agreement.tickets}:
            agreement.resume(sweep)
        for run in agreement.without_secrets.intersection(runs):
            if secrets.keys() >= set(agreement.tickets[run].secret_names):
                agreement.without_secrets.remove(run)
                self._secrets[run] = secrets

    def end(self, run: str, fate: Fate) -> None:
        """Take a run out of the queue, unless it has a keeper here by now. Those that follow it learn of its end."""
        if fate.outcome:
            self.agreement.note_result(run, fate.outcome)
        if run in self.agreement.tickets and run not in self._recorded:
            self.agreement.learn(run, fate)

    async def connect(self) -> None:
        """Listen for the peers and dial them. If that fails, the next call tries again."""
        if self._connected or not self._others:
            return
        own = next(node for node in self.group.nodes if node.name == self.node)
        try:
            self._transport.open(self.group.tunnel, self.group.key, SILENCE)
            await self._peers.listen(ports.listen(own.keeper_port, address=self._transport.listen_address))
        except (OSError, Refusal) as error:
            self._trouble = f"{self.node} cannot listen for the other queues: {error}"
        else:
            self._peers.dial(self._others, self._transport)
            self._connected = True

    def _hear(self, state: QueueState) -> None:
        is_news = state != self.agreement.peers.get(state.node) or state.node not in self._sent.hears
        self.agreement.hear(state, uptime())
        if is_news:
            self._changed()

    @property
    def awaited_runs(self) -> set[str]:
        """The runs whose records this member needs."""
        agreement = self.agreement
        return {*agreement.started_here, *(run for own in agreement.waiting for run in agreement.tickets[own].after)}

    def follow(self, known: Mapping[str, Sequence[Record]]) -> None:
        """Take in how runs have ended. `known` are the records on this machine, by run."""
        for run, found in known.items():
            if outcome := records.result_of(found):
                self.agreement.note_result(run, outcome)
        for run in self.agreement.started_here:
            hold = self._holds.get(run)
            if own := next((record for record in known.get(run, ()) if record.node == self.node), None):
                self._recorded.add(run)
                if hold:
                    hold.since = uptime()
                if own.phase == "ended":
                    self.agreement.end(run, own.outcome or "failed", causes.immediate_error(own))
            elif run in self._recorded and (not hold or uptime() - hold.since > _RECORD_PATIENCE):
                self._recorded.remove(run)
                self._fail(run, f"its keeper on {self.node} died as it started")

    def leases(self) -> list[Lease]:
        return [hold.lease for hold in self._holds.values()]

    def _lease(self, run: str, seat: NodeSpec) -> Lease:
        return Lease(run, units_of(seat.used_gpus, seat.slot), self.agreement.tickets[run].spec.gpu_memory)

    def turns(self) -> list[str]:
        self._offers, self._reasons = {}, {}
        return self.agreement.turns(uptime())

    def ask(self, dealer: Dealer, run: str) -> None:
        """Ask for the GPUs of one of the `turns`."""
        if run in self._holds:
            self._offers[run] = self._holds[run].seat
            return
        seats = self.agreement.tickets[run].seats
        answer = dealer.deal([self._lease(run, seat) for seat in seats], self.node)
        if isinstance(answer, int):
            self._offers[run] = seats[answer]
        else:
            self._reasons[run] = answer

    def advance(self) -> None:
        """Decide, store the decisions, and only then act on them."""
        agreement, before = self.agreement, set(self._holds)
        agreement.advance(self._offers)
        try:
            # First, or on a full disk one run after another would be given the same GPUs.
            self._hold_gpus()
            self._store()
            for run in set(agreement.started_here) - self._recorded:
                self._launch(run)
            self._store()
        except OSError as error:
            self._trouble = f"{self.node} cannot write its queue: {error.strerror}"
            return
        self._trouble = self._trouble if self._others and not self._connected else ""
        self._send()
        if before != self._holds.keys():
            self._changed()

    def _store(self) -> None:
        agreement = self.agreement
        for run, fate in agreement.ledger.fates.items():
            if fate.outcome and run not in self._recorded:
                if self.node in (fate.nodes or agreement.tickets[run].spec.names):
                    records.write_unstarted(agreement.tickets[run], self.node, fate)
                self._recorded.add(run)
        agreement.forget_ended([peer.name for peer in self._others])
        if self._stored_runs != agreement.tickets.keys():
            store.write(self.folder / "tickets.json", list(agreement.tickets.values()))
            self._stored_runs = set(agreement.tickets)
            for by_run in (self._secrets, self._logins):
                for run in by_run.keys() - agreement.tickets.keys():
                    del by_run[run]
        if self._stored != agreement.ledger:
            store.write(self.folder / "ledger.json", agreement.ledger)
            self._stored = agreement.stored()

    def _hold_gpus(self) -> None:
        wanted = {*self.agreement.claims, *self.agreement.started_here}
        for run in self._holds.keys() - wanted:
            self._holds.pop(run).listener.close()
        for run in wanted & self._offers.keys() - self._holds.keys():
            seat, listener = self._offers[run], ports.listen(0)
            self._holds[run] = _Hold(self._lease(run, seat), seat, listener, listener.getsockname()[1], uptime())

    def _launch(self, run: str) -> None:
        """Start the run's keeper, once every node of the run has said that it starts one too."""
        ticket, hold = self.agreement.tickets[run], self._holds.get(run)
        if not hold:
            self._fail(run, f"{self.node} was rebooted, or its queue was killed, just as the run was to start")
            return
        nodes = [dataclasses.replace(hold.seat, keeper_port=hold.port)]
        if ticket.takes_several:
            peers = [peer for peer in self.agreement.peers.values() if peer.stances.get(run) == "started"]
            known = {peer.node: peer.ports[run] for peer in peers if run in peer.ports} | {self.node: hold.port}
            if silent := [node for node in ticket.spec.names if node not in known]:
                if uptime() - hold.since > _PORTS_PATIENCE:
                    self._fail(run, f"{self.node} lost touch with {silent[0]} just as the run was to start")
                return
            nodes = [dataclasses.replace(node, keeper_port=known[node.name]) for node in ticket.spec.nodes]
        spec = dataclasses.replace(ticket.spec, nodes=tuple(nodes), min_nodes=min(ticket.spec.min_nodes, len(nodes)))
        secrets, login = dict(self._secrets.get(run, {})), self._logins.get(run, os.environ)
        try:
            client.start_queued(spec, self.node, ticket.key, secrets, login, hold.listener, records.now(ticket))
        except (OSError, Refusal) as error:
            self._fail(run, f"its keeper could not be started: {error}")
        else:
            self._recorded.add(run)
            hold.since = uptime()

    def _fail(self, run: str, why: str) -> None:
        self.agreement.end(run, "failed", why=why)
        self._changed()

    def _send(self) -> None:
        state = dataclasses.replace(self.agreement.state(), ports={run: hold.port for run, hold in self._holds.items()})
        if self._connected and (state != self._sent or uptime() - self._sent_at > BEAT / 2):
            self._sent, self._sent_at = state, uptime()
            self._peers.send(state)

    def waiting(self) -> Iterator[tuple[Ticket, Waiting]]:
        """The runs that could start on this node and have no record of their own here yet, with why they wait."""
        agreement = self.agreement
        for run, ticket in agreement.tickets.items():
            fate = agreement.ledger.fates.get(run)
            if run not in self._recorded and self.node in ((fate and fate.nodes) or ticket.spec.names):
                plain = Waiting(self._trouble or self._reasons.get(run, ""), agreement.order(run))
                yield ticket, plain if self._trouble or fate else agreement.held.get(run, plain)

    @property
    def is_done(self) -> bool:
        # After a reboot the peers need a moment to be heard.
        has_listened = len(self.agreement.peers) == len(self._others) or self.agreement.has_listened
        return self.agreement.is_done and has_listened and self._stored == self.agreement.ledger

    def close(self) -> None:
        self._peers.close()
        self._transport.close()
        with contextlib.suppress(OSError):
            store.remove(self.folder)
