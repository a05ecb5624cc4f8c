"""The first release, from git's history, beside this one on the same hosts."""

import json
import subprocess

import pytest

from tests.lab.cluster import CHECKOUT

from .project import DDP, Project, ranks

RELEASE = "bb23669"


@pytest.fixture
def released(lab):
    archive = subprocess.run(
        ["git", "archive", "--prefix=old/rankdeck/", RELEASE, "runner", "tui"], cwd=CHECKOUT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"commit {RELEASE} is not in this clone")
    lab.operator.write("old.tar", archive.stdout)
    lab.operator.run("tar", "xf", "old.tar")
    lab.operator.write("old/rankdeck/__init__.py", "")
    options = {"cwd": "/home/ops/project", "env": {"PYTHONPATH": "/home/ops/old"}, "check": False}
    return lambda *words: lab.operator.run(lab.python, "-m", "rankdeck.tui", *words, **options)


@pytest.mark.slow
def test_its_run_is_seen_restarted_and_stopped_and_it_starts_no_second_copy_of_ours(lab, released):
    project = Project(lab, DDP)
    started = released("run", "--detach")
    assert started.returncode == 0, started.stderr
    project.await_training()
    (then,), (now,) = json.loads(released("runs", "--json").stdout)["runs"], project.runs()
    assert "transport" not in then and then.items() <= now.items()
    assert lab.rankdeck("run", "-d").returncode == 1
    waiting = lab.rankdeck("run", "--queue", "-d", check=True).stdout.strip()
    assert lab.rankdeck("restart", then["id"], check=True).stdout.strip() == then["id"]
    project.await_training(2)
    assert [run["state"] for run in project.runs()] == ["queued", "running"]
    assert "already running" in released("run", "--detach").stderr
    lab.rankdeck("stop", then["id"], check=True)
    project.await_training(run=waiting)
    assert "already running" in released("run", "--detach").stderr
    assert all(len(ranks(host)) == 1 for host in lab.hosts)
    assert released("stop").returncode == 0
    project.await_nothing_left()
    assert "training: restarts 0" in lab.rankdeck("logs", then["id"], check=True).stdout
