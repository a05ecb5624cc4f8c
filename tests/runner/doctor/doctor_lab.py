"""What the tests of the doctor and of the checks before a launch share."""

import json

TRAIN = """\
import argparse, os, resource, time
import torch, torch.distributed as dist
argparse.ArgumentParser().parse_args()
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
print(f"{os.environ['RANKDECK_NODE']} is rank {dist.get_rank()}, sum {total.item():.0f}, may open {soft == hard}")
dist.destroy_process_group()
"""
WAITING = TRAIN.replace("total = ", "while not os.path.exists('/home/ops/go-on'): time.sleep(0.05)\ntotal = ")
"""Trains on only after `let_go`."""
JOB = '[jobs.train]\ncommand = "train.py"\n'
DROP_ALL_BUT_SSH = """table inet filter { chain input {
    type filter hook input priority 0; policy drop;
    iif lo accept; ct state established,related accept; tcp dport { 22, 29500 } accept
}; }"""
NO_TORCH = "/usr/bin/python3"
"""With `launcher = "env"` a job needs no torch, and the doctor takes a second."""


def cluster_toml(lab, jobs, python=None, **node_lines):
    """`python` is the lab's unless given, and left to be found where it is empty."""
    python = lab.python if python is None else python
    nodes = "".join(f"[nodes.{host.name}]\n{node_lines.get(host.name, '')}\n" for host in lab.hosts)
    return f'[defaults]\npython = "{python}"\n' * bool(python) + nodes + jobs


def plain_job(command="train.py", name="train", more=""):
    return f'[jobs.{name}]\ncommand = "{command}"\nlauncher = "env"\n{more}\n'


def doctor(lab, *argv, **options):
    """The findings, whose errors must agree with the exit status."""
    result = lab.rankdeck("doctor", "--json", *argv, **options)
    assert "Traceback" not in result.stderr, result.stderr
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == any(found["severity"] == "error" for found in findings)
    return findings


def faults(findings):
    return {(found["id"], found["node"]): found["severity"] for found in findings if found["id"] != "check-skipped"}


def skipped(findings):
    return [f"{found['summary']}: {found['evidence']}" for found in findings if found["id"] == "check-skipped"]


def limit_files(host, limits):
    """For later SSH logins; `limits` is `soft:hard`."""
    host.root("sh", "-c", f"prlimit --pid $(cat /run/sshd.pid) --nofile={limits}")


def let_go(lab):
    for host in lab.hosts:
        host.write("go-on", "")
