"""Copies of rankdeck's own code on a node."""

import os
import subprocess
import sys
import time

import pytest

from rankdeck.runner.agent.base import cache
from tests.lab import wait_until

LONG_AGO = (time.time() - cache.KEEP - 60,) * 2


def make(folder, name, used=LONG_AGO):
    (folder / name / "agent").mkdir(parents=True)
    os.utime(folder / name, used)
    return folder / name


def test_only_copies_that_nothing_has_used_for_weeks_are_removed(tmp_path):
    own, agents, ranks, unused = (make(tmp_path, f"code-{os.urandom(8).hex()}") for _ in range(4))
    recent = make(tmp_path, f"code-{'0' * 16}", None)
    foreign = [make(tmp_path, name) for name in ("code-of-mine", "demo", "psutil-Linux-x86_64-glibc")]
    make(tmp_path, f"{unused.name}.removing")
    # As an earlier release's agent and ranks name their copy, which they do not mark as used.
    waiting = [sys.executable, "-S", "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    users = [
        subprocess.Popen([*waiting, agents.name.removeprefix("code-")], **pipes),
        subprocess.Popen(waiting, env={**os.environ, "PYTHONPATH": f"{ranks}/ranks"}, **pipes),
    ]
    for user in users:
        user.stdout.readline()
    cache.tend(own)
    for user in users:
        user.communicate(b"\n")
    assert set(tmp_path.iterdir()) == {own, agents, ranks, recent, *foreign}
    cache.tend(recent)
    assert set(tmp_path.iterdir()) == {own, recent, *foreign}


def test_code_that_runs_from_elsewhere_touches_nothing(tmp_path):
    checkout, copy = make(tmp_path, "checkout"), make(tmp_path, f"code-{'0' * 16}")
    cache.tend(checkout)
    assert copy.exists() and checkout.stat().st_mtime == pytest.approx(LONG_AGO[0], abs=1)


def test_a_connection_clears_up_on_its_node(make_lab):
    lab = make_lab(1)
    copy = lab["n1"].write(f".cache/rankdeck/code-{'0' * 16}/old.py", "").parent
    os.utime(copy, LONG_AGO)
    lab.project({"cluster.toml": '[nodes.n1]\nworkdir = "~"\n'})
    lab.rankdeck_process("exec", "--", "sleep", "600")
    wait_until(lambda: len(list(copy.parent.glob("code-*"))) == 1 and not copy.exists())
