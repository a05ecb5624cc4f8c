"""The built-in trainer beside plain DDP, on three test hosts. CPU quotas make slow nodes, and tbf slow links.

python -m tests.benchmarks.trainer [CASE...] [--repeats N]
"""

import argparse
import itertools

from tests.benchmarks import trainer_memory, trainer_split
from tests.benchmarks.figures import spread
from tests.benchmarks.trainer_compress import compressed_speed, compressed_time_to_loss
from tests.benchmarks.trainer_data import flat_memory
from tests.benchmarks.trainer_hosts import EQUAL, PLAIN_DDP, SLOW_LINK, TRAINER, UNEVEN, speed, three_hosts
from tests.benchmarks.trainer_qlora import fine_tune
from tests.benchmarks.trainer_quality import time_to_loss

LARGE_CNN = ("--width", 56)
"""6.5 million parameters."""


def compare(title, batch, flags, contenders, quotas, rate, repeats):
    """Contenders are (name, program, steps to skip, steps to time), and take turns. The first is the baseline."""
    speeds = {name: [] for name, *_ in contenders}
    with three_hosts() as hosts:
        for _, (name, program, skipped, timed) in itertools.product(range(repeats), contenders):
            sizes = ["--global-batch-size", batch, "--batch-size", batch, "--max-steps", skipped + timed + 1]
            records = hosts.train(program, [*flags, *sizes, "--eval-samples", 0], quotas, rate)
            speeds[name].append(speed(records, batch, skipped))
    print(f"\n{title}. Median (range) of {repeats}.\n\n| | Samples/s | Against plain DDP |\n|---|---|---|")
    for name, own in speeds.items():
        ratios = [ours / theirs for ours, theirs in zip(own, speeds[contenders[0][0]], strict=True)]
        print(f"| {name} | {spread(own, 0)} | {spread(ratios, 2)} |", flush=True)


def uneven(repeats):
    contenders = [("plain DDP", PLAIN_DDP, 3, 15), ("trainer", TRAINER, 10, 25)]
    compare("Speeds 1 : 0.6 : 0.5, simple_cnn, batches of 384", 384, [], contenders, UNEVEN, None, repeats)


def equal(repeats):
    contenders = [("plain DDP", PLAIN_DDP, 3, 25), ("trainer", TRAINER, 10, 25)]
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


# Each with its number of rounds.
CASES = {
    "uneven": (uneven, 5),
    "equal": (equal, 5),
    "slow-link": (slow_link, 2),
    "quality": (time_to_loss, 1),
    "qlora": (lambda _: fine_tune(), 1),
    "hugging-face": (trainer_memory.against_hugging_face, 3),
    "show-memory": (trainer_memory.against_its_estimate, 1),
    "split-memory": (trainer_split.too_large_for_one, 1),
    "split-fsdp": (trainer_split.against_fsdp, 3),
    "split-uneven": (trainer_split.on_unequal_hosts, 5),
    "compress": (compressed_speed, 2),
    "compress-quality": (compressed_time_to_loss, 1),
    "data": (flat_memory, 1),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (all)")
    parser.add_argument("--repeats", type=int, help="rounds of each case (its own number)")
    chosen = parser.parse_args(arguments)
    if unknown := set(chosen.cases) - set(CASES):
        parser.error(f"no case is named {min(unknown)}")
    for case in chosen.cases or CASES:
        run, repeats = CASES[case]
        run(chosen.repeats or repeats)


if __name__ == "__main__":
    main()
