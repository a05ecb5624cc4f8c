"""`plan`'s predictions beside real runs. Run as root: python -m tests.benchmarks.plan [CASE]"""

import json
import statistics
import sys

from tests.benchmarks.trainer_hosts import EQUAL, SLOW_LINK, UNEVEN
from tests.lab import Lab
from tests.runner.network.network_lab import configure

JOB = '[jobs.train]\ncommand = "-m rankdeck.runner.train --eval-samples 0"\nenv.OMP_NUM_THREADS = "1"\n'
CASES = {"uneven": (UNEVEN, None), "slow-link": (EQUAL, SLOW_LINK)}
SETTLING_STEPS = 10
"""The balance and `--sync auto` take their measure in these."""
MEASURED_SECONDS = 8


def limit(lab, quotas):
    for host, quota in zip(lab.hosts, quotas, strict=True):
        host.cpu_quota(quota)


def measured_speed(lab, prediction, quotas):
    nodes, folder = prediction["nodes"], f"output-{len(prediction['nodes'])}"
    steps = SETTLING_STEPS + max(6, round(MEASURED_SECONDS / prediction["step_seconds"]))
    flags = ("--max-steps", steps, "--output", folder)
    # Quotas begin after the first step, since imports under them take long.
    limit(lab, [None] * len(quotas))
    run = lab.rankdeck_process("run", "--nodes", ",".join(nodes), "--", *flags)
    next(line for line in run.stdout if "step 1/" in line)
    limit(lab, quotas)
    log = run.communicate()[0]
    assert run.returncode == 0, log
    (metrics,) = lab[nodes[0]].home.glob(f"rankdeck/*/{folder}/metrics.jsonl")
    lines = map(json.loads, metrics.read_text().splitlines())
    return statistics.harmonic_mean(line["samples_per_second"] for line in lines if line["step"] > SETTLING_STEPS)


def compare(name):
    quotas, rate = CASES[name]
    with Lab(3) as lab:
        configure(lab, JOB)
        limit(lab, quotas)
        for host in lab.hosts:
            host.rate(rate)
        plan = json.loads(lab.rankdeck("plan", "--json", check=True, timeout=900).stdout)
        print(f"{name}: {plan['verdict']}")
        fastest_of_size = {len(each["nodes"]): each for each in reversed(plan["sets"])}
        for _, prediction in sorted(fastest_of_size.items()):
            predicted, measured = prediction["samples_per_second"], measured_speed(lab, prediction, quotas)
            print(
                f"  {','.join(prediction['nodes']):9} predicted {predicted:6.1f} samples/s, "
                f"measured {measured:6.1f}: {predicted / measured - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        compare(case)
