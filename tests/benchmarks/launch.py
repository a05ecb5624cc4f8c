"""Launch, restart and stop on three hosts, beside ssh + torchrun and mpirun.

Run as root: python -m tests.benchmarks.launch [ROUNDS]. Rounds alternate between the tools; the first is a warm-up. All
hosts share one clock, so the script itself says when it had its first collective and each later step.
"""

import re
import signal
import sys
import time

from tests.benchmarks.figures import spread
from tests.end_to_end.project import Project, ranks, read_until
from tests.lab import Lab, wait_until

SCRIPT = """
import os, time
for ours, theirs in (("RANK", "OMPI_COMM_WORLD_RANK"), ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")):
    os.environ.setdefault(ours, os.environ.get(theirs, ""))
import torch, torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 0:
    print("first collective at", time.time(), flush=True)
while True:
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 0:
        with open("steps", "a") as steps:
            print(os.environ.get("TORCHELASTIC_RESTART_COUNT"), time.time(), file=steps)
    time.sleep(0.02)
"""


def first_collective(process):
    return float(read_until(process, "first collective at").split()[-1])


def until_nothing_is_left(lab, began):
    """`began` is when the stop was asked for. Agents belong to the operator's connection, and end with it."""
    wait_until(lambda: not any(host.processes() for host in lab.hosts))
    return time.time() - began


def by_hand(lab):
    began, master = time.time(), lab.hosts[0].address
    torchrun = f"cd rankdeck/project && GLOO_SOCKET_IFNAME=eth0 exec {lab.python} -m torch.distributed.run"
    shells = [
        lab.operator.popen(
            "ssh", host.name, f"{torchrun} --nnodes 3 --node-rank {rank} --master-addr {master} train.py"
        )
        for rank, host in enumerate(lab.hosts)
    ]
    took = first_collective(shells[0]) - began
    for process in [process for host in lab.hosts for process in ranks(host)]:
        process.kill()
    until_nothing_is_left(lab, began)
    return {"ssh + torchrun: launch": took}


def with_mpirun(lab):
    settings = ["GLOO_SOCKET_IFNAME=eth0", f"MASTER_ADDR={lab.hosts[0].address}", "MASTER_PORT=29500"]
    options = ["--host", "n1,n2,n3", "--mca", "plm_rsh_no_tree_spawn", "1", "--wdir", "/home/ops/rankdeck/project"]
    mpirun = lab.operator.popen("mpirun", *options, "--bind-to", "none", "env", *settings, lab.python, "train.py")
    first_collective(mpirun)
    began = time.time()
    mpirun.send_signal(signal.SIGINT)
    mpirun.wait()
    return {"mpirun: Ctrl-C": until_nothing_is_left(lab, began)}


def with_rankdeck(lab, by_command):
    steps = lab.hosts[0].home / "rankdeck/project/steps"
    steps.unlink(missing_ok=True)
    began = time.time()
    running = lab.rankdeck_process("run")
    figures = {"rankdeck: launch": first_collective(running) - began}
    lab.rankdeck("restart", check=True)
    resumed = first_collective(running)
    figures["rankdeck: restart's pause"] = resumed - float(re.findall(r"(?m)^0 (.*)$", steps.read_text())[-1])
    began = time.time()
    if by_command:
        running.kill()
        lab.rankdeck("stop", check=True)
    else:
        running.send_signal(signal.SIGINT)
        running.wait()
    return figures | {f"rankdeck: {'stop' if by_command else 'Ctrl-C'}": until_nothing_is_left(lab, began)}


def main(count=5):
    with Lab(3) as lab:
        project = Project(lab, SCRIPT)
        # As a new user has it: rankdeck finds the Python.
        del project.config["defaults"]
        project.save()
        for host in lab.hosts:
            host.run("ln", "-s", lab.python.removesuffix("/bin/python"), "venv")
        rounds = []
        for _ in range(count + 1):
            rounds.append(with_rankdeck(lab, True) | by_hand(lab) | with_mpirun(lab) | with_rankdeck(lab, False))
    baselines = {"launch": "ssh + torchrun: launch", "restart's pause": "ssh + torchrun: launch"}
    print("| | Seconds | Ratio to its baseline |\n|---|---|---|")
    for name in sorted(rounds[0]):
        tool, _, what = name.partition(": ")
        baseline = baselines.get(what, "mpirun: Ctrl-C")
        ratios = [figures[name] / figures[baseline] for figures in rounds[1:] if tool == "rankdeck"]
        print(f"| {name} | {spread([figures[name] for figures in rounds[1:]])} | {spread(ratios)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
