"""Runs a job under bare torchrun on the test hosts, and returns its metrics."""

import itertools
import json
from pathlib import Path

TRAINER = ["-m", "rankdeck.runner.train"]
PLAIN_DDP = ["trainer_ddp.py"]
# Each set sums to under two cores, so that the quotas and not the machine set the speeds.
UNEVEN = (0.7, 0.42, 0.35)
EQUAL = (0.55, 0.55, 0.55)
SLOW_LINK = "100mbit"
_run_numbers = itertools.count(1)


def _launch(lab, arguments, port):
    return [
        host.popen(
            *(lab.operator_python, "-m", "torch.distributed.run", "--nproc-per-node", "1"),
            *("--nnodes", str(len(lab.hosts)), "--node-rank", str(rank)),
            *("--master-addr", lab.hosts[0].address, "--master-port", str(port)),
            *map(str, arguments),
            env={"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
        )
        for rank, host in enumerate(lab.hosts)
    ]


def train(lab, program, flags, quotas, rate=None, until=lambda line: False):
    """The lines of metrics.jsonl. `until` sees each line of the log, and can stop the run."""
    number = next(_run_numbers)
    for host in lab.hosts:
        host.write("trainer_ddp.py", Path(__file__).with_name("trainer_ddp.py").read_text())
        host.cpu_quota(None)
        host.rate(rate)
    processes = _launch(lab, [*program, *flags, "--output", f"output-{number}"], 29500 + number)
    log, stopped = [], False
    for line in processes[0].stdout:
        log.append(line)
        # Quotas begin after the first step, since imports under them take minutes.
        if line.startswith("step 1/"):
            for host, quota in zip(lab.hosts, quotas, strict=True):
                host.cpu_quota(quota)
        if not stopped and until(line):
            stopped = True
            for process in processes:
                process.terminate()
    log += [process.communicate()[0] for process in processes]
    if not stopped and any(process.returncode for process in processes):
        raise RuntimeError("".join(log))
    lines = (lab.hosts[0].home / f"output-{number}/metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]
