"""Seeded random faults on a DDP script over three hosts, with no operator connected. Only rank 0 saves, in place.

Run as root: python -m tests.benchmarks.faults [COUNT [SEED]]. A fault counts as detected when a keeper's record on
another node, or for a rank's fault on its own, names the victim; and as recovered at the next attempt's first step.
"""

import collections
import random
import sys
import time

from tests.benchmarks.figures import spread
from tests.end_to_end.project import ORDERS, Project, order, ranks
from tests.lab import Lab, wait_until

TIMEOUT = 5
SCRIPT = f"""{ORDERS}
import torch, torch.distributed as dist

dist.init_process_group("gloo")
saved = torch.load("step.pt") if RESTARTS else 0
lowest = torch.tensor(saved)
dist.all_reduce(lowest, dist.ReduceOp.MIN)
assert lowest == saved and bool(saved) == bool(RESTARTS), "the ranks resume from different steps, or from none"
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(saved + 1, saved + 4 if RESTARTS else 10**9):
    model(torch.ones(2, 4)).sum().backward()
    if RANK == 0 and step % 10 == 1:
        torch.save(step, "step.pt")
    if step == saved + 1:
        print(f"training: restarts {{RESTARTS}},")
    obey()
    time.sleep(0.05)
del model
dist.destroy_process_group()
"""
EXPECTED = {
    "crash": "rank-failed",
    "kill": "rank-killed",
    "freeze": "rank-stalled",
    "power loss": "node-lost",
    "cable": "node-lost",
    "partition": "node-lost",
    "power loss mid-save": "node-lost",
    "kill mid-save": "rank-killed",
    "new address": "node-lost",
}


def inflict(kind, victim, peers):
    """Returns what undoes it."""
    if kind.endswith("mid-save"):
        order(victim, "torn = open('step.pt', 'wb', 0); torn.write(b'PK\\3\\4'); time.sleep(600)")
        wait_until(lambda: (victim.home / "rankdeck/project/step.pt").stat().st_size == 4)
        return inflict(kind.removesuffix(" mid-save"), victim, peers)
    if kind == "crash":
        order(victim, "raise ValueError('a fault')")
    elif kind == "kill":
        ranks(victim)[0].kill()
    elif kind == "freeze":
        ranks(victim)[0].suspend()
    elif kind == "power loss":
        victim.power_off()
        return victim.power_on
    elif kind == "cable":
        victim.cut()
        return victim.mend
    elif kind == "new address":
        victim.root("sh", "-c", "ip addr flush dev eth0; ip addr add 10.77.0.99/24 dev eth0")
        return lambda: victim.root("sh", "-c", f"ip addr flush dev eth0; ip addr add {victim.address}/24 dev eth0")
    else:
        addresses = ", ".join(peer.address for peer in peers)
        chains = f"chain i {{ type filter hook input priority 0; ip saddr {{ {addresses} }} drop; }}; "
        chains += f"chain o {{ type filter hook output priority 0; ip daddr {{ {addresses} }} drop; }};"
        victim.firewall(f"table inet f {{ {chains} }}")
        return lambda: victim.firewall("")
    return lambda: None


def one_fault(lab, chance, kind):
    restarts, victim = int(chance.random() < 0.8), lab["n1"] if "mid-save" in kind else chance.choice(lab.hosts)
    peers = [host for host in lab.hosts if host is not victim]
    timeouts = {"node_timeout": TIMEOUT, "stall_timeout": TIMEOUT}
    project = Project(lab, SCRIPT, shared=["step.pt"], restarts=restarts, min_nodes=2, **timeouts)
    run = project.start()
    wait_until(
        lambda: all((project.record(host)["saved_at"] or 0) > project.record(host)["created"] for host in lab.hosts)
    )
    time.sleep(chance.random())
    began = time.time()
    undo = inflict(kind, victim, peers)

    def named():
        record = project.record(peers[0] if EXPECTED[kind] == "node-lost" else victim)
        return any(item["node"] == victim.name for item in record["alerts"] + record["incidents"])

    wait_until(named)
    detected, recovered = time.time() - began, None
    if restarts:
        project.await_training(2, peers[:1], run)
        recovered = time.time() - began
    project.await_nothing_left(peers)
    undo()
    project.await_nothing_left()
    result = project.runs()[0]
    blamed = [(finding["id"], finding["node"]) for finding in result["findings"][:1]]
    right = blamed == [(EXPECTED[kind], victim.name)] and result["state"] == ("succeeded" if restarts else "failed")
    if not right:
        print(f"WRONG: {kind} on {victim.name} with restarts = {restarts}: {result}", file=sys.stderr)
    return right, detected, recovered


def main(count=27, seed=4):
    chance, results = random.Random(seed), collections.defaultdict(list)
    kinds = (list(EXPECTED) * count)[:count]
    chance.shuffle(kinds)
    with Lab(3) as lab:
        for kind in kinds:
            results[kind].append(one_fault(lab, chance, kind))
            print(kind, *results[kind][-1], file=sys.stderr)
    print("| Fault | Blamed and ended rightly | Seconds to detect | Seconds to recover |\n|---|---|---|---|")
    for kind in filter(results.get, EXPECTED):
        right, detected, recovered = zip(*results[kind], strict=True)
        recovered = [seconds for seconds in recovered if seconds]
        print(f"| {kind} | {sum(right)} of {len(right)} | {spread(detected)} | {spread(recovered)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
