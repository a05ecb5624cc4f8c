"""The example in each command's help, run word for word on hosts that have the examples' names."""

import importlib
import shlex

import pytest

from rankdeck.tui.cli.app import COMMANDS
from tests.lab import wait_until

TRAINER = "-m rankdeck.runner.train --model simple_cnn --dataset synthetic_image --max-steps 1000000"
# `setup` downloads torch, and `demo` has a test of its own.
NOT_RUN = {"setup", "demo"}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_example_works(make_lab):
    lab, done = make_lab(2), set()
    laptop, attic = lab.hosts
    for host in lab.hosts:
        host.rename_user("dev")
    attic.sshd("Port 22", "Port 2222")
    for host in (lab.operator, *lab.hosts):
        host.run("cp", "-r", lab.folder / "venv", "venv")
    names = {"laptop.lan": laptop, "attic attic.lan": attic}
    aliases = (f"Host {name}\n  HostName {host.address}\n  User dev\n" for name, host in names.items())
    lab.operator.write(".ssh/config", "".join(aliases) + "Host *\n  StrictHostKeyChecking accept-new\n")

    def words(name):
        done.add(name)
        return shlex.split(importlib.import_module(f"rankdeck.tui.cli.{name}").EXAMPLE)[1:]

    def example(name, status=0):
        result = lab.rankdeck(*words(name), timeout=300)
        assert result.returncode == status, f"{name}:\n{result.stdout}{result.stderr}"
        return result.stdout

    launch = "torchrun --nnodes 2 --node-rank $1 --master-addr $MASTER train.py\n"
    config = lab.project({"train.py": "", "launch.sh": launch}) / "cluster.toml"
    for name in ("import_", "init"):
        example(name)
        assert "[nodes.attic]" in config.read_text()
        config.unlink()
    nodes = '[nodes.desktop]\nlocal = true\npython = "~/venv/bin/python"\n[nodes.laptop]\nhost = "dev@laptop.lan"\n'
    lab.project({"cluster.toml": f'{nodes}[jobs.finetune]\ncommand = "{TRAINER}"\n'})
    for name in ("add", "status", "sync", "doctor", "net", "plan", "exec_"):
        example(name)
    following = [lab.rankdeck_process(*words("run"))]
    wait_until(lambda: "step" in lab.rankdeck("logs").stdout, 300)
    following += [lab.rankdeck_process(*words(name)) for name in ("attach", "logs")]
    assert "rank 1 on laptop" in example("stacks")
    example("debug", status=1)
    assert example("restart").strip() in example("runs")
    example("stop")
    assert all("step" in process.communicate(timeout=120)[0] for process in following)
    assert [process.returncode for process in following] == [1, 1, 0]
    queued = lab.rankdeck("run", "--queue", "-d", "--", "--max-steps", "2", check=True).stdout.strip()
    for name in ("queue", "wait", "retry", "wait", "resume", "wait", "show", "compare", "clean"):
        example(name)
    assert queued in example("compare")
    laptop.write("rankdeck/project/checkpoints/last.pt", "weights")
    example("pull")
    assert (config.parent / "pulled/laptop/checkpoints/last.pt").exists()
    lab.project({"node1.log": "step 1\n", "node2.log": "RuntimeError: received 0 items of ancdata\n"})
    assert "fd-limit" in example("explain", status=1)
    assert done == set(COMMANDS) - NOT_RUN
