"""Runs that the last release started or queued, on hosts where it is then replaced. It is taken from git's history."""

import subprocess

import pytest

from tests.lab.cluster import CHECKOUT

from .project import DDP, PLAIN, Project, ranks

RELEASE = "65870bb"


def install_release(lab):
    """Returns a function that runs a command of the release, and returns what it printed."""
    archive = subprocess.run(
        ["git", "archive", "--prefix=old/rankdeck/", RELEASE, "runner", "tui"], cwd=CHECKOUT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"commit {RELEASE} is not in this clone")
    lab.operator.write("old.tar", archive.stdout)
    lab.operator.run("tar", "xf", "old.tar")
    lab.operator.write("old/rankdeck/__init__.py", "")
    options = {"cwd": "/home/ops/project", "env": {"PYTHONPATH": "/home/ops/old"}}
    return lambda *words: lab.operator.run(lab.python, "-m", "rankdeck.tui", *words, **options).stdout.strip()


@pytest.mark.parametrize("script", [PLAIN, pytest.param(DDP, marks=pytest.mark.slow)], ids=["plain", "ddp"])
def test_its_run_and_its_waiting_runs_are_followed_restarted_and_stopped(make_lab, script):
    lab = make_lab(2)
    project, released = Project(lab, script), install_release(lab)
    first = released("run", "--detach")
    project.await_training()
    waiting, cancelled = (released("run", "--queue", "--detach") for _ in range(2))
    assert len(list(lab["n1"].home.glob(".cache/rankdeck/code-*"))) == 1
    states = {first: "running", waiting: "queued", cancelled: "queued"}
    assert {run["id"]: run["state"] for run in project.runs()} == states
    assert len(list(lab["n1"].home.glob(".cache/rankdeck/code-*"))) == 2
    assert "already running" in lab.rankdeck("run", "--detach").stderr
    assert "train.py" in lab.rankdeck("stacks", first, check=True).stdout

    lab.rankdeck("stop", cancelled, check=True)
    ours = lab.rankdeck("run", "--queue", "--detach", check=True).stdout.strip()
    assert lab.rankdeck("restart", first, check=True).stdout.strip() == first
    project.await_training(2, run=first)
    lab.rankdeck("stop", first, check=True)

    project.await_training(run=waiting)
    assert all(len(ranks(host)) == 1 for host in lab.hosts)
    lab.rankdeck("stop", waiting, check=True)

    project.await_training(run=ours)
    lab.rankdeck("stop", ours, check=True)
    project.await_nothing_left()
    assert {run["id"]: run["state"] for run in project.runs()} == dict.fromkeys([*states, ours], "stopped")
    assert "training: restarts 0" in lab.rankdeck("logs", first, check=True).stdout
