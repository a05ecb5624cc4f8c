"""The keepers' state machine, in a simulated network that loses, delays, repeats and splits."""

import heapq
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.agent.keeper import consensus
from rankdeck.runner.agent.keeper.consensus import Consensus
from rankdeck.runner.agent.model.spec import NodeSpec, RunSpec, is_quorum

TICK = 0.5
TIMEOUT = 6


class Keeper:
    """What the real keeper does around the machine, with ranks that are only a number."""

    def __init__(self, spec, name):
        self.name = name
        self.machine = Consensus(spec, name, 0)
        self.training = None
        self.busy_until = 0
        self.state = "up"
        self.latest = {}
        self.votes = {}

    def step(self, now, chance):
        machine = self.machine
        machine.advance(now)
        state = machine.state
        assert self.votes.setdefault(state.attempt, state.members) == state.members, "voted twice"
        if self.training and not machine.port:
            self.busy_until = self.busy_until or now + chance.uniform(0, 2)
            if now >= self.busy_until:
                self.training, self.busy_until = None, 0
        elif machine.port:
            assert self.training in (None, (state.attempt, state.members)), "voted with ranks alive"
            self.training = state.attempt, state.members
        elif state.in_attempt:
            machine.offer_port(29500)
        elif not state.outcome and not machine.cut_off:
            machine.set_ready(True)
        if machine.everyone_knows and not self.training and machine.announces is not None:
            self.state = "leaving"


class World:
    def __init__(self, count, min_nodes, restarts, seed=0, loss=0.0):
        self.names = [f"n{number}" for number in range(1, count + 1)]
        nodes = tuple(NodeSpec(name, "python", "/") for name in self.names)
        self.spec = RunSpec(
            "r", "p", "j", 0, ("x",), nodes, min_nodes=min_nodes, restarts=restarts, node_timeout=TIMEOUT
        )
        self.keepers = {name: Keeper(self.spec, name) for name in self.names}
        self.chance, self.loss = random.Random(seed), loss
        self.now, self.cut, self.mail, self.sequence = 0.0, set(), [], itertools.count(1)
        self.started = {}
        self.final_stop_at = None
        self.keepers[self.chance.choice(self.names)].machine.go(1)

    def awake(self):
        return [keeper for keeper in self.keepers.values() if keeper.state in ("up", "leaving")]

    def isolate(self, *names):
        inside = set(names)
        self.cut |= {(a, b) for a in self.names for b in self.names if (a in inside) != (b in inside)}

    def kill(self, name, state):
        """`dead` is a machine that refuses connections; `off` is one that says nothing."""
        self.keepers[name].state, self.keepers[name].training = state, None

    def revive(self, name):
        old, self.keepers[name] = self.keepers[name], Keeper(self.spec, name)
        self.keepers[name].votes = old.votes
        self.keepers[name].machine = machine = Consensus(self.spec, name, self.now)
        machine.resume(old.machine.state.attempt, old.machine.state.members, 1, old.machine.attempts_left)

    def run(self, seconds, tick=TICK):
        for _ in range(int(seconds / tick)):
            self.now += tick
            self.deliver()
            for keeper in self.awake():
                keeper.step(self.now, self.chance)
                self.send(keeper)
                if keeper.state == "leaving":
                    keeper.state = "dead"
            self.check()

    def send(self, keeper):
        number = next(self.sequence)
        for peer in self.keepers.values():
            if peer is keeper or (keeper.name, peer.name) in self.cut:
                continue
            if peer.state == "dead" and not any(item[3].node == peer.name for item in self.mail):
                keeper.machine.refused(peer.name)
            while self.chance.random() >= self.loss:
                delay = self.chance.expovariate(1 / (0.01 + self.loss * 3))
                heapq.heappush(self.mail, (self.now + delay, number, peer.name, keeper.machine.state))
                if self.chance.random() >= self.loss:
                    break

    def deliver(self):
        while self.mail and self.mail[0][0] <= self.now:
            _, number, name, state = heapq.heappop(self.mail)
            keeper = self.keepers[name]
            # Only newer heartbeats are heard.
            if keeper.state == "up" and number > keeper.latest.get(state.node, 0):
                keeper.latest[state.node] = number
                keeper.machine.hear(state, self.now)

    def groups(self):
        groups = {}
        for keeper in self.keepers.values():
            if keeper.training:
                groups.setdefault(keeper.training, []).append(keeper.name)
        return groups

    def check(self):
        groups = self.groups()
        assert sum(is_quorum(names, self.names) for names in groups.values()) <= 1, "two live groups"
        for attempt, members in groups:
            assert self.started.setdefault(attempt, members) == members, "one attempt started twice"
            assert is_quorum(members, self.names) and len(members) >= self.spec.min_nodes
            assert attempt <= 1 + self.spec.restarts + max(k.machine.state.regroupings for k in self.keepers.values())
        unstopped = [name for name, keeper in self.keepers.items() if keeper.machine.state.outcome != "stopped"]
        voted = max(keeper.machine.state.attempt for keeper in self.keepers.values())
        if self.final_stop_at is None and not is_quorum(unstopped, self.names):
            self.final_stop_at = voted
        assert self.final_stop_at is None or max(self.started, default=0) <= self.final_stop_at, "trained after a stop"

    def outcomes(self):
        return {name: keeper.machine.state.outcome for name, keeper in self.keepers.items()}

    def finish_training(self):
        for keeper in self.awake():
            if keeper.training:
                keeper.machine.report("succeeded")

    def misfortune(self):
        chance = self.chance
        keeper = self.keepers[chance.choice(self.names)]
        kind = chance.choices(
            ["crash", "split", "one-way", "heal", "die", "sleep", "wake", "stop", "save", "revive"],
            [6, 5, 3, 5, 2, 2, 3, 0.5, 4, 4],
        )[0]
        if kind == "crash" and keeper.training and keeper.state == "up":
            keeper.machine.report("failed")
        elif kind == "split":
            self.isolate(*chance.sample(self.names, chance.randint(1, len(self.names))))
        elif kind == "one-way":
            self.cut.add((keeper.name, chance.choice(self.names)))
        elif kind == "heal":
            self.cut.clear()
        elif kind == "die":
            self.kill(keeper.name, chance.choice(["dead", "off"]))
        elif kind == "sleep" and keeper.state == "up":
            keeper.state = "asleep"
        elif kind == "wake" and keeper.state == "asleep":
            keeper.state = "up"
        elif kind == "save" and keeper.state == "up":
            keeper.machine.saved()
        elif kind == "revive" and keeper.state in ("dead", "off") and not keeper.machine.state.outcome:
            self.revive(keeper.name)
        elif kind == "stop" and keeper.state == "up":
            keeper.machine.conclude("stopped")


@given(
    count=st.integers(1, 6),
    least=st.integers(1, 6),
    restarts=st.integers(0, 12),
    loss=st.sampled_from([0, 0.1, 0.4]),
    seed=st.integers(0, 1 << 32),
)
def test_never_two_groups_a_stop_is_final_and_every_run_ends(monkeypatch, count, least, restarts, loss, seed):
    monkeypatch.setattr(consensus, "CUT_OFF_LIMIT", 60)
    monkeypatch.setattr(consensus, "PREPARE_LIMIT", 30)
    world = World(count, min(least, count), restarts, seed, loss)
    world.run(10)
    for _ in range(20):
        world.misfortune()
        world.run(world.chance.choice([0.5, 1, 4, 9]))
    for keeper in world.keepers.values():
        keeper.state = "up" if keeper.state == "asleep" else keeper.state
    # The network stays as broken as it is. A keeper that never had the Go is ended by its operator's leaving.
    for _ in range(600):
        world.finish_training()
        world.run(1)
        if not any(keeper.machine.state.first_attempt for keeper in world.awake()):
            break
    assert not [keeper.name for keeper in world.awake() if keeper.machine.state.first_attempt]
    assert not world.groups()


def training(count, min_nodes, restarts=3):
    world = World(count, min_nodes, restarts)
    world.run(5)
    assert world.groups() == {(1, tuple(world.names)): world.names}
    return world


def test_a_run_succeeds_only_when_all_nodes_have():
    world = training(3, 3)
    world.keepers["n1"].machine.report("succeeded")
    world.run(20)
    assert set(world.outcomes().values()) == {None}
    world.finish_training()
    world.run(5)
    assert set(world.outcomes().values()) == {"succeeded"}
    assert [name for name, keeper in world.keepers.items() if keeper.machine.announces] == ["n1"]


def test_a_short_drop_costs_nothing():
    world = training(3, 2)
    world.isolate("n2")
    world.run(TIMEOUT - 2)
    world.cut.clear()
    world.run(20)
    assert list(world.groups()) == [(1, ("n1", "n2", "n3"))]


@pytest.mark.parametrize("lost", ["n1", "n2", "n3"])
def test_of_three_any_one_may_be_lost_and_joins_the_next_restart(lost):
    world = training(3, 2)
    survivors = [name for name in world.names if name != lost]
    world.isolate(lost)
    world.run(TIMEOUT + 8)
    assert world.groups() == {(2, tuple(survivors)): survivors}
    world.cut.clear()
    world.run(5)
    world.keepers[survivors[1]].machine.report("failed")
    world.run(8)
    assert world.groups() == {(3, tuple(world.names)): world.names}


def test_of_two_only_the_first_goes_on_alone():
    world = training(2, 1)
    world.isolate("n1")
    world.run(TIMEOUT + 8)
    assert world.groups() == {(2, ("n1",)): ["n1"]}
    assert world.keepers["n2"].machine.cut_off


def test_without_restarts_a_lost_node_ends_the_run_on_both_sides_and_one_announces_it():
    world = training(3, 3, restarts=0)
    world.isolate("n1")
    world.run(TIMEOUT + 8)
    assert set(world.outcomes().values()) == {"failed"}
    assert [name for name, keeper in world.keepers.items() if keeper.machine.announces] == ["n2"]
    assert [name for name, keeper in world.keepers.items() if keeper.machine.tells_of_end] == ["n1", "n2"]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("away", ["n1", "n2"])
def test_with_restarts_and_no_min_nodes_the_run_waits_out_a_long_outage(monkeypatch, count, away):
    monkeypatch.setattr(consensus, "PREPARE_LIMIT", 10)
    world = training(count, count)
    world.isolate(away)
    world.run(TIMEOUT * 20)
    assert not world.groups() and set(world.outcomes().values()) == {None}
    world.cut.clear()
    world.run(8)
    assert world.groups() == {(2, tuple(world.names)): world.names}


def test_a_refused_dial_costs_nothing_while_the_peer_is_heard():
    world = training(2, 2, restarts=0)
    for _ in range(20):
        world.keepers["n1"].machine.refused("n2")
        world.keepers["n1"].machine.advance(world.now)
        world.run(0.5)
    assert list(world.groups()) == [(1, ("n1", "n2"))]


@pytest.mark.parametrize("restarts", [1, 3])
def test_a_save_lets_a_revived_node_in_and_uses_none_of_the_restarts(restarts):
    world = training(3, 2, restarts)
    world.kill("n3", "dead")
    world.run(12)
    world.keepers["n1"].machine.saved()
    world.revive("n3")
    world.run(8)
    assert list(world.groups()) == [(2, ("n1", "n2"))], "nothing ends an attempt between saves"
    world.keepers["n1"].machine.saved()
    world.run(8)
    assert list(world.groups()) == [(3, ("n1", "n2", "n3"))]
    assert {keeper.machine.attempts_left for keeper in world.keepers.values()} == {restarts - 1}


def test_time_asleep_counts_before_old_heartbeats_do():
    world = training(3, 2)
    sleeper = world.keepers["n3"].machine
    sleeper.hear(sleeper.peers["n1"], world.now + TIMEOUT + 1)
    assert sleeper.state.verdict == "failed"
    assert sleeper.port is None


def test_restarts_are_used_up():
    world = training(2, 2, restarts=2)
    for attempt in (1, 2, 3):
        assert [number for number, _ in world.groups()] == [attempt]
        world.keepers["n2"].machine.report("failed")
        world.run(8)
    assert set(world.outcomes().values()) == {"failed"}


def test_a_node_that_was_cut_off_hears_of_a_stop():
    world = training(3, 2)
    world.isolate("n3")
    world.keepers["n1"].machine.conclude("stopped")
    world.run(3)
    world.cut.clear()
    world.run(3)
    assert set(world.outcomes().values()) == {"stopped"}
