"""A spread sweep that loses one of its three nodes in the middle of a run, with the operator cut off.

Run as root: python -m tests.benchmarks.healing [ROUNDS [SECONDS]]. A run sleeps, so that two cores can stand for three
machines. The best possible time has no gaps between runs, and the lost node works only until it is lost.
"""

import math
import sys
import time

from tests.benchmarks.figures import spread
from tests.benchmarks.queue import RUNS
from tests.end_to_end.project import Project
from tests.lab import Lab, wait_until

SCRIPT = """
import os, sys, time
import torch

def note(word):
    with open(os.path.expanduser("~/times"), "a") as times:
        print(word, sys.argv[2], time.time(), file=times)

note("began")
time.sleep(float(sys.argv[1]))
note("ended")
"""
FINISHED_BEFORE_THE_LOSS = 2


def noted(hosts, word):
    """The setting and the time of each run that has noted `word` on these hosts."""
    lines = [line for host in hosts if (path := host.home / "times").exists() for line in path.read_text().splitlines()]
    return [(setting, float(moment)) for kind, setting, moment in map(str.split, lines) if kind == word]


def one_round(seconds):
    with Lab(3) as lab:
        project, (lost, *others) = Project(lab, SCRIPT, restarts=1), lab.hosts
        seeds = ",".join(map(str, range(RUNS)))
        lab.rankdeck("run", "-d", "--spread", "--sweep", f"seed={seeds}", "--", str(seconds), check=True)
        lab.operator.cut()
        wait_until(lambda: len(noted([lost], "began")) > FINISHED_BEFORE_THE_LOSS, 300)
        time.sleep(seconds / 2)
        lost.power_off()
        wait_until(lambda: len(noted(lab.hosts, "ended")) == RUNS, 600)
        project.await_nothing_left(others)
        ended = dict(noted(lab.hosts, "ended"))
        lab.operator.mend()
        assert len(ended) == RUNS and [run["state"] for run in project.runs()] == ["succeeded"] * RUNS
        return max(ended.values()) - min(moment for _, moment in noted(lab.hosts, "began"))


def main(count=2, seconds=10):
    best = math.ceil((RUNS - FINISHED_BEFORE_THE_LOSS) / 2) * seconds
    totals = [one_round(seconds) for _ in range(count)]
    print(f"| {RUNS} runs of {seconds} s | Seconds | To the best possible |\n|---|---|---|")
    print(f"| One of three nodes is lost | {spread(totals, 1)} | {spread([t / best for t in totals])} of {best} s |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
