"""`breakpoint()` in a rank, and `rankdeck debug`."""

import signal
import subprocess

import pytest

from tests.lab import wait_until

from .podman import give_podman
from .project import DDP, PLAIN, Project, order, ranks, read_until

STOPS = """
import os

def main():
    rank, factor = int(os.environ["RANK"]), 1
    breakpoint()
    print(f"rank {rank} has factor {factor}")

main()
"""


def waiting(project):
    findings = project.runs()[0]["findings"]
    return [finding["summary"].split()[1] for finding in findings if finding["id"] == "rank-at-breakpoint"]


def await_waiting(project, *ranks):
    wait_until(lambda: waiting(project) == list(map(str, ranks)), what=f"ranks {ranks} to wait")


def debug(lab, typed, *options):
    process = lab.rankdeck_process("debug", *options, stdin=subprocess.PIPE)
    return process.communicate(typed, timeout=60)[0], process.returncode


def at_prompt(lab):
    process = lab.rankdeck_process("debug", stdin=subprocess.PIPE)
    print("p 6 * 7", file=process.stdin, flush=True)
    read_until(process, "42\n")
    return process


def test_ranks_wait_for_their_prompts_with_no_port_and_no_stall(make_lab):
    lab = make_lab(2)
    project = Project(lab, STOPS, {"n1": {"nproc": 2}, "n2": {}}, launcher="env", stall_timeout=3)
    attached = lab.rankdeck_process("run")
    assert "train.py:" in read_until(attached, "rankdeck debug")
    await_waiting(project, 0, 1, 2)
    assert {bool(rank.net_connections()) for rank in ranks(lab["n1"])} == {False}

    said, status = debug(lab, "where\nfactor = 5\np '\\x1b[2J' + 'é' * 100_000\nprint('\\x1b[2Jx')\nq\n", "--rank", "1")
    assert status == 0 and "Rank 1 waits on" in said and "é" * 100_000 in said
    assert "\x1b" not in said and "shim.py" not in said and "main()" in said
    said, status = debug(lab, "", "--rank", "7")
    assert status == 2 and "rank 2 on n2" in said
    assert (
        "Rank 2 goes on"
        in debug(lab, "n\ninteract\nprint(rank + 40)\n", "--rank", "2")[0] + debug(lab, "c", "--rank", "2")[0]
    )
    await_waiting(project, 0, 1)
    said, status = debug(lab, "p rank\nc\np rank, factor\nc\n")
    assert status == 0 and "\n0\n" in said and "(1, 5)" in said

    said = attached.communicate(timeout=60)[0]
    assert attached.returncode == 0 and "rank 1 has factor 5" in said and "rank-stalled" not in said
    said, status = debug(lab, "")
    assert status == 1 and "its state is succeeded" in said


def test_the_prompt_outlives_operators_and_a_stop_lets_the_script_save(make_lab):
    lab = make_lab(1)
    project = Project(lab, stop_grace=600)
    project.start()
    order(
        lab["n1"], "signal.signal(signal.SIGTERM, lambda *_: 0); breakpoint(); breakpoint(); sys.exit(print('saved'))"
    )
    await_waiting(project, 0)
    at_prompt(lab).kill()
    interrupted = at_prompt(lab)
    interrupted.send_signal(signal.SIGINT)
    read_until(interrupted, "waits on")
    first, second = at_prompt(lab), at_prompt(lab)
    read_until(first, "taken over")
    lab.rankdeck("stop", check=True)
    read_until(second, "being stopped")
    assert [process.wait(60) for process in (interrupted, first, second)] == [0, 0, 0]
    assert "|saved" in project.log(lab["n1"])
    project.await_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "printed"), [("0", "has factor 1"), ("mine.hook", "called from main"), ("mine.old", "without-terminal")]
)
def test_a_users_own_hook_is_left_alone(make_lab, value, printed):
    lab = make_lab(1)
    mine = "import sys\nhook = lambda: print('called from', sys._getframe(1).f_code.co_name)\n"
    mine += "from pdb import set_trace as old\n"
    Project(lab, STOPS, files={"mine.py": mine}, launcher="env", env={"PYTHONBREAKPOINT": value})
    result = lab.rankdeck("run")
    assert printed in result.stdout + result.stderr


@pytest.mark.slow
def test_peers_in_a_collective_are_not_stalled_until_the_rank_goes_on(make_lab):
    lab = make_lab(2)
    project = Project(lab, DDP, stall_timeout=5)
    project.start()
    order(lab["n2"], "breakpoint()\ntime.sleep(600)")
    await_waiting(project, 1)
    assert "Rank 1 waits on" in debug(lab, "time.sleep(12)\n")[0]
    assert [finding["id"] for finding in project.runs()[0]["findings"]] == ["rank-at-breakpoint"]
    debug(lab, "c\n")
    assert project.await_state("failed")["findings"][0]["id"] == "rank-stalled"


@pytest.mark.slow
def test_a_worker_process_in_a_container_waits_until_it_is_killed(make_lab):
    lab = make_lab(1)
    give_podman(lab, lab["n1"])
    worker = "import multiprocessing\nmultiprocessing.Process(target=lambda: breakpoint()).start()\n"
    project = Project(lab, worker + PLAIN, launcher="env", container="localhost/trainer")
    project.start()
    await_waiting(project, 0)
    assert "inside" in debug(lab, "p open('/marker').read()\n")[0]
    assert "has ended" in debug(lab, "import os; os.kill(os.getpid(), 9)\n")[0]
    await_waiting(project)
