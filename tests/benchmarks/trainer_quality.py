"""Time to the same held-out loss for each sync mode, since compression can cost steps."""

import re

from rankdeck.runner.train.options import SYNC_MODES
from tests.benchmarks.figures import spread
from tests.benchmarks.trainer_hosts import EQUAL, SLOW_LINK, TRAINER, three_hosts

TARGET = 0.3
FLAGS = ("--global-batch-size", 192, "--max-steps", 400, "--eval-every", 5, "--eval-samples", 512)


def _reached(line):
    found = re.match(r"held-out loss after \d+ steps is ([\d.]+)", line)
    return found and float(found[1]) < TARGET


def time_to_loss(repeats):
    steps, seconds = {mode: [] for mode in SYNC_MODES}, {mode: [] for mode in SYNC_MODES}
    with three_hosts() as hosts:
        for seed in range(repeats):
            for mode in SYNC_MODES:
                flags = [*FLAGS, "--sync", mode, "--seed", seed]
                records = hosts.train(TRAINER, flags, EQUAL, SLOW_LINK, until=_reached)
                last = next((each["step"] for each in records if each.get("eval_loss", TARGET) < TARGET), None)
                if last is None:
                    raise RuntimeError(f"--sync {mode} did not reach a held-out loss of {TARGET}")
                steps[mode].append(last)
                seconds[mode].append(sum(each["seconds"] for each in records[:last]))
    print(f"\nTo a held-out loss of {TARGET}: 100 Mbit/s, 2.1 million parameters, evaluation not counted.")
    print(f"Median (range) of {repeats} seeds.\n\n| --sync | Steps | Seconds |\n|---|---|---|")
    for mode in SYNC_MODES:
        print(f"| {mode} | {spread(steps[mode], 0)} | {spread(seconds[mode], 1)} |", flush=True)
