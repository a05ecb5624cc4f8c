"""Start, stop and restart with random timing, the operator killed at any point."""

import os
import random
import signal
import time

import pytest

from tests.end_to_end.project import Project, ranks, temporary_files
from tests.lab import wait_until

CYCLES = int(os.environ.get("CYCLES", 200))


def meddle(lab, chance, *command):
    """Run a command, and now and then interrupt it, kill it or stop the run under it."""
    process = lab.rankdeck_process(*command)
    fate = chance.choice(["finish", "finish", "kill", "interrupt", "stop"])
    if fate != "finish":
        time.sleep(chance.uniform(0.3, 1.5))
    said = lab.rankdeck("stop").stderr if fate == "stop" else ""
    if fate in ("kill", "interrupt"):
        process.send_signal(signal.SIGKILL if fate == "kill" else signal.SIGINT)
    said += process.communicate(timeout=120)[0]
    # Ctrl-C while Python itself starts is Python's to report.
    assert "Traceback" not in said or "KeyboardInterrupt" in said, said


def settled(project):
    """All nodes train one attempt, or none does; and `runs` agrees."""
    states = [run["state"] for run in project.runs()]
    counts = [len(ranks(host)) for host in project.lab.hosts]
    training = states[:1] == ["running"]
    assert set(states[1:]) <= {"stopped", "starting", "running", "stopping"}, project.runs()
    return (
        set(states[training:]) <= {"stopped"} and counts == [int(training)] * len(counts) and (states[:1] or ["none"])
    )


@pytest.mark.timeout(7200)
def test_nothing_is_left_and_no_run_is_in_a_wrong_state(lab):
    project, chance = Project(lab, stop_grace=1), random.Random(8)
    for cycle in range(CYCLES):
        meddle(lab, chance, "run", "--detach")
        if chance.random() < 0.5:
            lab.project({"edited.py": f"cycle = {cycle}"})
            meddle(lab, chance, "restart")
        if chance.random() < 0.5:
            meddle(lab, chance, "stop")
        if wait_until(lambda: settled(project), what=f"cycle {cycle} to settle") == ["running"]:
            lab.rankdeck("stop", check=True)
        project.await_nothing_left()
        for host in lab.hosts:
            assert {line.split()[3].rpartition(":")[2] for line in host.run("ss", "-Hltn").stdout.splitlines()} == {
                "22"
            }
            assert "rankdeck" not in host.run("ss", "-Hxa").stdout
            assert not temporary_files(host)
    assert {run["state"] for run in project.runs()} == {"stopped"}
    project.start()
