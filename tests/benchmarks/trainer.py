"""The built-in trainer beside plain DDP, on three test hosts. CPU quotas make slow nodes, and tbf slow links.

python -m tests.benchmarks.trainer [uneven] [equal] [slow-link] [quality] [qlora] [--repeats N]
"""

import argparse
import itertools

from tests.benchmarks.figures import spread
from tests.benchmarks.trainer_hosts import EQUAL, PLAIN_DDP, SLOW_LINK, TRAINER, UNEVEN, train
from tests.benchmarks.trainer_qlora import fine_tune
from tests.benchmarks.trainer_quality import time_to_loss
from tests.lab import Lab

LARGE_CNN = ("--width", 56)
"""6.5 million parameters."""


def compare(title, batch, flags, contenders, quotas, rate, repeats):
    """Contenders are (name, program, steps to skip, steps to time), and take turns. The first is the baseline."""
    speeds = {name: [] for name, *_ in contenders}
    with Lab(3) as lab:
        for _, (name, program, skipped, timed) in itertools.product(range(repeats), contenders):
            sizes = ["--global-batch-size", batch, "--batch-size", batch, "--max-steps", skipped + timed + 1]
            records = train(lab, program, [*flags, *sizes, "--eval-samples", 0], quotas, rate)
            speeds[name].append(batch * timed / (records[skipped + timed - 1]["time"] - records[skipped - 1]["time"]))
    print(f"\n{title}. Median (range) of {repeats}.\n\n| | Samples/s | Against plain DDP |\n|---|---|---|")
    for name, own in speeds.items():
        ratios = [ours / theirs for ours, theirs in zip(own, speeds[contenders[0][0]], strict=True)]
        print(f"| {name} | {spread(own, 0)} | {spread(ratios, 2)} |", flush=True)


def uneven(repeats):
    contenders = [
        ("plain DDP", PLAIN_DDP, 4, 25),
        ("trainer", TRAINER, 10, 30),
        ("trainer, --no-balance", [*TRAINER, "--no-balance"], 6, 20),
    ]
    compare("Speeds 1 : 0.6 : 0.5, simple_cnn, batches of 384", 384, [], contenders, UNEVEN, None, repeats)


def equal(repeats):
    contenders = [("plain DDP", PLAIN_DDP, 4, 30), ("trainer", TRAINER, 10, 30)]
    compare("Equal nodes, simple_cnn, batches of 384", 384, [], contenders, EQUAL, None, repeats)


def slow_link(repeats):
    contenders = [
        ("plain DDP", PLAIN_DDP, 2, 3),
        ("--sync fp16", [*TRAINER, "--sync", "fp16"], 2, 4),
        ("--sync powersgd", [*TRAINER, "--sync", "powersgd"], 5, 20),
        ("--sync diloco", [*TRAINER, "--sync", "diloco"], 25, 25),
    ]
    title = "100 Mbit/s, 6.5 million parameters, batches of 192"
    compare(title, 192, LARGE_CNN, contenders, EQUAL, SLOW_LINK, repeats)


CASES = {
    "uneven": uneven,
    "equal": equal,
    "slow-link": slow_link,
    "quality": time_to_loss,
    "qlora": lambda _: fine_tune(),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (all)")
    parser.add_argument("--repeats", type=int, default=3)
    chosen = parser.parse_args(arguments)
    if unknown := set(chosen.cases) - set(CASES):
        parser.error(f"no case is named {min(unknown)}")
    for case in chosen.cases or CASES:
        CASES[case](chosen.repeats)


if __name__ == "__main__":
    main()
