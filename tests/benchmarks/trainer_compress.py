"""The `compress` key on an unchanged DDP script, at 100 Mbit/s."""

import itertools

from tests.benchmarks.figures import spread
from tests.benchmarks.trainer_hosts import EQUAL, PLAIN_DDP, SLOW_LINK, speed, three_hosts

TARGET = 0.5
BATCH = 192


def _train(hosts, mode, *flags, batch=BATCH, rate=SLOW_LINK):
    env = {"RANKDECK_COMPRESS": mode} if mode != "none" else {}
    return hosts.train(PLAIN_DDP, ["--global-batch-size", batch, *flags], EQUAL, rate, env=env)


def compressed_speed(repeats):
    """A link without a limit shows about the most that compression can gain. A smaller batch computes less."""
    # Mode, link, steps to skip and steps in all.
    contenders = {
        "none": ("none", SLOW_LINK, 1, 4),
        "fp16": ("fp16", SLOW_LINK, 1, 5),
        "powersgd": ("powersgd", SLOW_LINK, 4, 20),
        "none, with no limit on the link": ("none", None, 2, 12),
    }
    speeds = {(batch, name): [] for batch in (BATCH, BATCH // 4) for name in contenders}
    with three_hosts() as hosts:
        for _, (batch, name) in itertools.product(range(repeats), speeds):
            mode, rate, skipped, total = contenders[name]
            flags = ("--width", 56, "--eval-samples", 0, "--max-steps", total)
            speeds[batch, name].append(speed(_train(hosts, mode, *flags, batch=batch, rate=rate), batch, skipped))
    print(f"\nA DDP script at 100 Mbit/s, 6.5 million parameters. Median (range) of {repeats}.\n")
    print("| Batch | compress | Samples/s | Against none |\n|---|---|---|---|")
    for (batch, name), own in speeds.items():
        ratios = [ours / theirs for ours, theirs in zip(own, speeds[batch, "none"], strict=True)]
        print(f"| {batch} | {name} | {spread(own, 0)} | {spread(ratios)} |", flush=True)


def compressed_time_to_loss(repeats):
    print(f"\nA DDP script to a held-out loss of {TARGET}: 100 Mbit/s, 2.1 million parameters, evaluation not counted.")
    print(f"Median (range) of {repeats} seeds.\n\n| compress | Steps | Seconds |\n|---|---|---|")
    flags = ("--max-steps", 400, "--eval-every", 5, "--eval-samples", 256, "--until-loss", TARGET)
    with three_hosts() as hosts:
        for mode in ("none", "fp16", "powersgd"):
            runs = [_train(hosts, mode, "--seed", seed, *flags) for seed in range(repeats)]
            if any(records[-1]["eval_loss"] >= TARGET for records in runs):
                raise RuntimeError(f"{mode} did not reach a held-out loss of {TARGET}")
            seconds = [sum(each["seconds"] for each in records) for records in runs]
            print(f"| {mode} | {spread([*map(len, runs)], 0)} | {spread(seconds, 1)} |", flush=True)
