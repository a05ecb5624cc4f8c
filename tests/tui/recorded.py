"""Made-up clusters that hold still, for testing what the screen draws."""

import asyncio
import dataclasses
import json
import math
from pathlib import Path

from rankdeck.runner.agent.keeper import client
from rankdeck.runner.agent.machine import busiest
from rankdeck.runner.agent.model import logfile
from rankdeck.runner.agent.model.readings import Driver, Gpu, GpuProcess, Machine, Python, Sample
from rankdeck.runner.agent.model.record import Attempt, HeldSave, Incident, Rank, Record
from rankdeck.runner.agent.network.dial import Probe
from rankdeck.runner.agent.network.facts import Address, Interface, ListeningPort, NetworkFacts, network_facts
from rankdeck.runner.agent.runs import log_tails
from rankdeck.runner.config import Config, Job, Node
from rankdeck.runner.findings import Finding
from rankdeck.runner.network.check import NetworkReport
from rankdeck.runner.network.links import PairLink
from rankdeck.runner.nodes.cluster import Cluster
from rankdeck.runner.nodes.link import NodeDown
from rankdeck.runner.nodes.snapshot import Down, NodeState
from rankdeck.runner.rank.reports import Setup, StepsEvent

NOW, UPTIME = 1_800_000_000.0, 5000.0
GIB = 1 << 30
RUN = "20270115-074800-a1b2"
NAMES = ("desktop", "laptop", "attic", "nas")
TRAINING = NAMES[:3]
CARDS = {
    "desktop": ("NVIDIA GeForce RTX 5070 Ti", 16, 300),
    "laptop": ("NVIDIA GeForce RTX 4070 Laptop GPU", 8, 115),
    "attic": ("NVIDIA GeForce RTX 3070 Ti", 8, 290),
}
TRACEBACK = "Traceback (most recent call last):\n  File \"train.py\", line 31, in <module>\nKeyError: '[/labels]'"
BLOCKED = Finding(
    "ephemeral-ports-blocked",
    "error",
    "attic",
    "attic's firewall drops the ports that ranks use",
    "desktop -> 192.0.2.3:41235 timed out",
    "sudo ufw allow from 192.0.2.1 to any port 32768:60999 proto tcp",
)


SAVES = (HeldSave(4, 400, NOW - 40, 10**9), HeldSave(3, 300, NOW - 300, 10**9, "previous"))


def node(name, second=0, **changes):
    """The node as it was `second` seconds ago."""
    index, wave = NAMES.index(name), math.sin(second / 5 + len(name))
    gpus = ()
    if name in CARDS:
        model, memory, limit = CARDS[name]
        ours = GpuProcess(4100 + index, 5 * GIB, "ops", "python train.py", RUN, index)
        gpus = (
            Gpu(
                *(0, f"GPU-{index}", model, (8, 6), round(85 + 10 * wave), int(memory * 0.8 * GIB), memory * GIB),
                *(round(66 + 3 * wave), limit * (0.8 + wave / 10), limit, 0),
                (ours, GpuProcess(77, GIB // 2, "guest", "[bold]blender")),
            ),
        )
    sample = Sample(gpus, 30 + 10 * wave, 9 * GIB, 32 * GIB, 400 * GIB, 0, 2e6, 11e6, 11e6)
    driver = Driver("580.65" if index else "570.13", (12, 8)) if gpus else Driver()
    machine = Machine(name, "ops", "/home/ops", "/home/ops/lab", name, "6.8.0", "x86_64", False, 16, driver)
    python = Python("/home/ops/venv/bin/python", "cluster.toml", "3.11.9", "2.7.0")
    state = NodeState(name, True, None, machine, python, sample, UPTIME - second, 0.0004 * (1 + 3 * index), 0.0)
    return dataclasses.replace(state, **changes)


def with_gpu(state, **changes):
    gpus = (dataclasses.replace(state.gpus[0], **changes),)
    return dataclasses.replace(state, sample=dataclasses.replace(state.sample, gpus=gpus))


def records(outcome=None, run=RUN, job="finetune", began=NOW - 720, incidents=(), attempts=1):
    ended = NOW - 120 if outcome else None
    found = []
    for rank, name in enumerate(TRAINING):
        code = {None: None, "succeeded": 0}.get(outcome, 1 if name == "laptop" else -15)
        ranks = (Rank(rank, "exited" if outcome else "running", 4100 + rank, code, ended),)
        history = [Attempt(n, TRAINING, began, began + 60, "failed", ranks) for n in range(1, attempts)]
        record = Record(
            *(run, 1, name, job, began, TRAINING, ("train.py", "--epochs", "3")),
            min_nodes=3,
            address=f"192.0.2.{rank + 1}",
            phase="ended" if outcome else "running",
            launched=True,
            outcome=outcome,
            attempts=(*history, Attempt(attempts, TRAINING, began + 60 * (attempts - 1), ended, outcome, ranks)),
            incidents=tuple(incidents),
            hears=tuple(peer for peer in TRAINING if peer != name),
            saved_at=NOW - (300 if name == "attic" else 40),
            saves=SAVES[name == "attic" :],
            alive=not outcome,
        )
        found.append(record)
    return found


def stored(lines, attempt=1):
    """A keeper's log of (time, rank, text)."""
    return "".join(f"{time} {attempt} {rank} |{text}\n" for time, rank, text in lines).encode()


def logs(attempt=1, failing=False):
    printed = {name: [(NOW - 700, rank, "loading the model")] for rank, name in enumerate(TRAINING)}
    for step in range(20, 420, 20):
        loss, speed = 1.2 + 2 * math.exp(-step / 120), 5100 + step % 70
        text = f"step {step}/1500  loss {loss:.4f}  80.0 samples/s  {speed} tokens/s"
        printed["desktop"].append((NOW - 402 + step, 0, text))
    if failing:
        printed["laptop"] += [(NOW - 1, 1, f"[rank1]: \x1b[31m{line}") for line in TRACEBACK.split("\n")]
    return {name: stored(lines, attempt) + step_times(name, attempt) for name, lines in printed.items()}


def step_times(name, attempt):
    """A node's events. The laptop is the slowest, and the attic's loader lags a little."""
    rank, setup = TRAINING.index(name), Setup(len(TRAINING), "transformers", ("balance",))
    data, passes = [(0.01, 0.5), (0.01, 0.84), (0.06, 0.52)][rank]
    times = [(step, 8, 1.0, data, passes, 0.02, 0.96 - data - passes, 0) for step in range(390, 400)]
    event = {"event": "times", **dataclasses.asdict(StepsEvent(400, setup, times))}
    return f"{NOW - 2} {attempt} {rank} ={json.dumps(event)}\n".encode()


class RecordedAgent:
    def __init__(self, cluster, name):
        self._cluster, self._name = cluster, name

    async def stream(self, function, *arguments):
        if function is busiest.watch:
            yield [busiest.BusyProcess(4100, 180, 3 * GIB, "ops", "python train.py", RUN, 0)]
            await asyncio.Event().wait()
        assert function is logfile.read
        yield self._cluster.logs.get(self._name, b""), True

    async def call(self, function, *arguments):
        if function is client.stacks:
            where = "train.py:24 in load_batch" if self._name == "laptop" else "train.py:31 in backward"
            return [(TRAINING.index(self._name), f"train.py:40 in <module>\n{where}")]
        if function is log_tails.tails:
            return [(self._cluster.logs.get(self._name, b""), False) for _ in arguments[1]]
        assert function is network_facts
        card = Interface("eth0", "cable", (Address(f"192.0.2.{NAMES.index(self._name) + 1}", 24),), True, 1500, 1000)
        return NetworkFacts((card,), (), (32768, 60999), "ufw", listening=(ListeningPort("0.0.0.0", 22),))


class RecordedCluster(Cluster):
    """It dials nothing."""

    def __init__(self, states=None, known=(), printed=None, jobs=("finetune",), keys=None):
        self.states = {state.name: state for state in states or map(node, NAMES)}
        self.known, self.logs = list(known), printed or {}
        nodes = {name: Node(name, local=name == "desktop") for name in self.states}
        tasks = {name: Job(name, ("train.py",), tuple(nodes)[:3]) for name in jobs}
        super().__init__(Config("home-lab", Path("/nowhere"), Path("/nowhere/cluster.toml"), nodes, tasks, keys or {}))

    async def reload(self, config):
        self.config = config

    async def await_first_contact(self, nodes=None, timeout=None):
        """Nothing is connecting."""

    def change(self, *states, known=None):
        self.states |= {state.name: state for state in states}
        self.known = self.known if known is None else known
        self._notify()

    @property
    def nodes(self):
        return dict(self.states)

    def records(self):
        return ((record.node, record) for record in self.known)

    def agent(self, name):
        if down := self.states[name].down:
            raise NodeDown(down.reason, down.message, down.fix)
        return RecordedAgent(self, name)


def network(cluster, blocked=False):
    def link(source, target):
        if not cluster.nodes[source].online or not cluster.nodes[target].online:
            return PairLink(source, target, "")
        return PairLink(
            source,
            target,
            "",
            Probe(outcome="filtered", port=41235)
            if blocked and target == "attic"
            else Probe(outcome="open", port=41235, rtt=0.0004),
        )

    names = list(cluster.nodes)
    routes = {name: (f"192.0.2.{number}", "eth0") for number, name in enumerate(names, 1)}
    media = {name: "cable, 1 Gbit/s" for name in names if cluster.nodes[name].online}
    return NetworkReport(routes, [link(a, b) for a in names for b in names if a != b], [BLOCKED] * blocked, media)


def healthy(**options):
    return RecordedCluster(known=records(), printed=logs(), **options)


def failing():
    raised = [
        Incident("exception", "laptop", attempt, NOW - 121, "KeyError: '[/labels]'", 1, TRACEBACK, fatal=True)
        for attempt in (1, 2)
    ]
    states = [
        node("desktop"),
        with_gpu(node("laptop"), throttle=0x20, temperature=87),
        with_gpu(node("attic"), utilization=None, memory_used=None, temperature=None, power=None, error="GPU is lost"),
        node("nas"),
    ]
    earlier = records("succeeded", "20270114-080000-c3d4", "evaluate", NOW - 86400)
    return RecordedCluster(states, [*records("failed", incidents=raised, attempts=2), *earlier], logs(2, True))


def half_offline():
    refused = Down("refused", "192.0.2.4 refused the connection on port 22.", "Start sshd there.", UPTIME + 7)
    lost = Down("time-out", "192.0.2.2 did not answer within 10 s.", "Check that it is on.", UPTIME + 3)
    states = [
        node("desktop"),
        node("laptop", 130, online=False, down=lost),
        node("attic", 12),
        NodeState("nas", down=refused),
    ]
    return RecordedCluster(states, records(), logs())
