"""Runs a job under bare torchrun on the test hosts, and returns its metrics."""

import itertools
import json
from pathlib import Path

TRAINER = ["-m", "rankdeck.runner.train"]
PLAIN_DDP = ["trainer_ddp.py"]
_run_numbers = itertools.count(1)


def launch(lab, hosts, arguments, env=None):
    port = 29500 + next(_run_numbers)
    return [
        host.popen(
            *(lab.operator_python, "-m", "torch.distributed.run", "--nproc-per-node", "1"),
            *("--nnodes", str(len(hosts)), "--node-rank", str(rank)),
            *("--master-addr", hosts[0].address, "--master-port", str(port)),
            *map(str, arguments),
            env={"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", **(env or {})},
        )
        for rank, host in enumerate(hosts)
    ]


def train(lab, program, flags, quotas, rate=None, env=None):
    """The lines of metrics.jsonl. Quotas begin with the first step, since imports under them take minutes."""
    output = f"output-{next(_run_numbers)}"
    for host in lab.hosts:
        host.write("trainer_ddp.py", Path(__file__).with_name("trainer_ddp.py").read_text())
        host.cpu_quota(None)
        host.rate(rate)
    processes = launch(lab, lab.hosts, [*program, *flags, "--output", output], env)
    log = []
    for line in processes[0].stdout:
        log.append(line)
        if line.startswith("step 1/"):
            for host, quota in zip(lab.hosts, quotas, strict=True):
                host.cpu_quota(quota)
    log += [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise RuntimeError("".join(log))
    return [
        json.loads(line) for line in (lab.hosts[0].home / output / "metrics.jsonl").read_text().splitlines()
    ]
