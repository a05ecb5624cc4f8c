"""Seeded random faults on a checkpointing DDP script over three hosts, with no operator connected.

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
saved = torch.tensor(int(open("step").read()) if RESTARTS else 0)
dist.all_reduce(saved, dist.ReduceOp.MAX)
assert bool(saved) == bool(RESTARTS), "the checkpoint was lost"
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(saved + 1, saved + 4 if RESTARTS else 10**9):
    model(torch.ones(2, 4)).sum().backward()
    open("step.new", "w").write(str(step))
    os.replace("step.new", "step")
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
}


def inflict(kind, victim, peers):
    """Returns what undoes it."""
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
    else:
        addresses = ", ".join(peer.address for peer in peers)
        chains = f"chain i {{ type filter hook input priority 0; ip saddr {{ {addresses} }} drop; }}; "
        chains += f"chain o {{ type filter hook output priority 0; ip daddr {{ {addresses} }} drop; }};"
        victim.firewall(f"table inet f {{ {chains} }}")
        return lambda: victim.firewall("")
    return lambda: None


def one_fault(lab, chance, kind):
    restarts, victim = int(chance.random() < 0.8), chance.choice(lab.hosts)
    peers = [host for host in lab.hosts if host is not victim]
    project = Project(lab, SCRIPT, restarts=restarts, min_nodes=2, node_timeout=TIMEOUT, stall_timeout=TIMEOUT)
    run = project.start()
    time.sleep(chance.random())
    began = time.time()
    undo = inflict(kind, victim, peers)

    def named():
        record = project.record(peers[0] if EXPECTED[kind] == "node-lost" else victim)
        return any(item["node"] == victim.name for item in record["alerts"] + record["incidents"])

    wait_until(named)
    detected, recovered = time.time() - began, None
    if restarts:
        wait_until(lambda: "training: restarts 1," in project.log(peers[0], run), 180)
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


def main(count=50, seed=4):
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
