"""Resuming, restarting and retrying runs of both kinds, and starting one from another's output."""

import json

import pytest

from tests.lab import wait_until

from .project import Project

# Counts up in `out/count` until `--to`, going on from what is there. It waits at 3 until `~/end` appears.
COUNTING = """
import os, sys, time

flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])
os.makedirs("out", exist_ok=True)
count = int(open("out/count").read()) if os.path.exists("out/count") else 0
print(f"began VERSION at {count}")
while count < int(flags.get("to", 5)):
    if count == 3:
        print("waiting")
        while not os.path.exists(os.path.expanduser("~/end")):
            time.sleep(0.02)
    count += 1
    with open("out/count.tmp", "w") as file:
        file.write(str(count))
    os.rename("out/count.tmp", "out/count")
if not os.path.lexists("latest"):
    os.symlink(os.path.abspath("out/count"), "latest")
"""
EVALUATE = """
print("found", open("latest").read())
open("latest", "w").write("damaged")
"""


class Counting(Project):
    def __init__(self, lab, **job):
        super().__init__(lab, COUNTING, files={"evaluate.py": EVALUATE}, launcher="env", **job)
        self.config["jobs"]["evaluate"] = {"command": "evaluate.py", "launcher": "env"}
        self.save()

    def do(self, *words):
        return self.lab.rankdeck(*words, check=True).stdout.strip()

    def beginnings(self, run):
        lines = self.do("logs", run).splitlines()
        return [f"{line.split()[0]} {line.partition('began ')[2]}" for line in lines if "began" in line]

    def finish(self, run):
        for host in self.lab.hosts:
            host.write("end", "")
        (result,) = json.loads(self.do("wait", run, "--json", "--timeout", "100"))["runs"]
        return result


@pytest.mark.slow
def test_a_queued_run_is_restarted_resumed_on_another_node_and_built_on(make_lab):
    lab = make_lab(2)
    project, (n1, _) = Counting(lab), lab.hosts
    (queued,) = json.loads(project.do("run", "train", "--queue", "-d", "--json", "--nodes", "n1"))["runs"]
    run = queued["id"]
    project.await_log(n1, "waiting")
    follower = project.do("run", "evaluate", "-d", "--from", run, "--nodes", "n2")
    lab.project({"train.py": COUNTING.replace("VERSION", "edited")})
    assert project.do("restart", run) == run
    project.await_log(n1, "began edited")
    assert lab.rankdeck("wait", follower, "--timeout", "0.1").returncode == 124
    project.do("stop", follower)
    project.do("stop", run)
    lab.project({"train.py": "raise SystemExit('not frozen')"})
    assert project.do("resume", run, "--nodes", "n2", "--", "--to=7") == run
    follower = project.do("run", "evaluate", "-d", "--from", run, "--nodes", "n1")
    lab.operator.cut()
    for host in lab.hosts:
        host.write("end", "")
    project.await_log(n1, "found 7")
    project.await_nothing_left()
    lab.operator.mend()
    result = project.finish(run)
    assert (result["attempt"], result["nodes"], result["command"][-1]) == (3, ["n2"], "--to=7")
    project.do("resume", run, "--nodes", "n1", "--", "--to=8")
    assert project.finish(run)["state"] == "succeeded"
    assert project.beginnings(run) == ["n1 VERSION at 0", "n1 edited at 3", "n2 edited at 3", "n1 edited at 7"]
    assert project.do("logs", run, "--tail", "1").endswith("began edited at 7")
    project.await_nothing_left()


def test_a_plain_run_is_resumed_retried_and_built_on(make_lab):
    lab = make_lab(2)
    project, (n1, n2) = Counting(lab), lab.hosts
    n1.write("rankdeck/project/old-notes.txt", "")
    n1.run("touch", "-d", "yesterday", "rankdeck/project/old-notes.txt")
    run = project.do("run", "train", "-d", "--nodes", "n1")
    project.await_log(n1, "waiting")
    assert "has not ended" in lab.rankdeck("resume", run).stderr
    project.do("stop", run)
    assert project.do("resume", "--", "--to=6") == run
    assert project.finish(run)["attempt"] == 2
    assert project.beginnings(run) == ["n1 VERSION at 0", "n1 VERSION at 3"]
    (follower,) = json.loads(project.do("run", "evaluate", "--from", run, "--nodes", "n2", "--json"))["runs"]
    assert "found 6" in project.log(n2) and (n1.home / "rankdeck/project/out/count").read_text() == "6"
    assert not (n2.home / f"rankdeck/project/.rankdeck/runs/{follower['id']}/old-notes.txt").exists()
    again = project.finish(project.do("retry", run))
    assert (again["retry_of"], again["nodes"], again["command"][-1]) == (run, ["n1"], "--to=6")
    assert "may have replaced its output" in lab.rankdeck("resume", run).stderr


@pytest.mark.slow
def test_a_run_of_two_nodes_is_restarted_while_it_waits_and_its_sweep_resumed(make_lab):
    lab = make_lab(2)
    project, (n1, n2) = Counting(lab), lab.hosts
    sweep = project.do("run", "train", "-d", "--sweep", "to=4,5")
    project.await_log(n2, "waiting")
    second, first = (run["id"] for run in project.runs())
    lab.project({"train.py": COUNTING.replace("VERSION", "edited")})
    assert project.do("restart", second) == second
    assert [run["state"] for run in project.runs()] == ["queued", "running"]
    project.do("stop", sweep)
    assert project.do("resume", sweep).split() == [first, second]
    for host in lab.hosts:
        host.write("end", "")
    assert "2 succeeded" in lab.rankdeck("wait", check=True).stderr
    assert sorted(project.beginnings(first)) == [f"{node} VERSION at {at}" for node in ("n1", "n2") for at in (0, 3)]
    assert sorted(project.beginnings(second)) == ["n1 edited at 0", "n2 edited at 0"]
    project.do("clean", sweep, "--yes")
    wait_until(lambda: not list(n1.home.glob("rankdeck/project/.rankdeck/runs/*")))
    project.await_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--queue",)], ids=["plain", "queued"])
def test_a_run_is_resumed_from_an_earlier_save_on_a_node_that_never_had_it(make_lab, options):
    lab = make_lab(2)
    project = Counting(lab, shared=["out/"])
    run = project.do("run", "train", "-d", "--nodes", "n1", *options)
    earlier = project.await_run(lambda run: run["saves"])["saves"][0]["number"]
    assert earlier in [save["number"] for save in project.finish(run)["saves"][1:]]
    assert "has no save 99" in lab.rankdeck("resume", run, "--save", "99").stderr
    project.do("resume", run, "--save", str(earlier), "--nodes", "n2", "--", "--to=6")
    project.finish(run)
    project.do("resume", run, "--nodes", "n1")
    project.finish(run)
    assert project.beginnings(run) == ["n1 VERSION at 0", "n2 VERSION at 3", "n1 VERSION at 6"]


@pytest.mark.slow
def test_a_run_that_waits_for_another_still_does_after_a_restart(make_lab):
    lab = make_lab(2)
    project = Counting(lab)
    run = project.do("run", "train", "-d", "--queue", "--nodes", "n1")
    follower = project.do("run", "train", "-d", "--after", run, "--nodes", "n2")
    project.do("restart", follower)
    assert f"it follows {run}" in project.do("queue")


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["resume", "retry"])
def test_a_cancelled_follower_waits_again_for_the_run_that_goes_on(make_lab, verb):
    project = Counting(make_lab(2))
    run = project.do("run", "train", "-d", "--queue", "--nodes", "n1")
    follower = project.do("run", "train", "-d", "--after", run, "--nodes", "n2")
    project.do("stop", run)
    wait_until(lambda: [each["state"] for each in project.runs()] == ["stopped", "stopped"])
    run, follower = project.do(verb, run), project.do(verb, follower)
    assert f"it follows {run}" in project.do("queue")
    assert project.finish(follower)["state"] == "succeeded"


@pytest.mark.slow
def test_a_restart_keeps_the_save_that_a_waiting_run_is_to_begin_from(make_lab):
    lab = make_lab(1)
    project = Counting(lab, shared=["out/"])
    run = project.do("run", "train", "-d", "--queue")
    earlier = project.await_run(lambda run: run["saves"])["saves"][0]["number"]
    project.finish(run)
    (lab["n1"].home / "end").unlink()
    project.do("run", "train", "-d", "--queue")
    project.do("resume", run, "--save", str(earlier))
    project.do("restart", run)
    project.finish(run)
    assert project.beginnings(run) == ["n1 VERSION at 0", "n1 VERSION at 3"]


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["stop", "wait"])
def test_a_follower_does_not_go_by_how_a_resumed_run_ended_the_first_time(make_lab, verb):
    lab = make_lab(2)
    project, (n1, _) = Counting(lab), lab.hosts
    run = project.do("run", "train", "-d", "--nodes", "n1", "--", "--to=4" if verb == "stop" else "--to=2")
    project.do(verb, run)
    project.do("resume", run, "--nodes", "n2", "--force", "--", "--to=7")
    follower = project.do("run", "evaluate", "-d", "--from", run, "--nodes", "n1")
    assert f"it follows {run}" in project.do("queue")
    assert project.finish(follower)["state"] == "succeeded" and "found 7" in project.log(n1)


@pytest.mark.slow
def test_a_run_that_goes_on_without_its_first_node_gets_the_files_of_rank_0(make_lab):
    lab = make_lab(2)
    project, (_, n2) = Counting(lab), lab.hosts
    only_rank_0 = 'open("own", "a").write(os.environ["RANK"])\nif os.environ["RANK"] == "1": sys.exit()\nos.makedirs('
    lab.project({"train.py": COUNTING.replace("os.makedirs(", only_rank_0)})
    queued = project.do("run", "train", "-d", "--queue", "--", "--to=2")
    project.do("wait", queued)
    project.do("resume", queued, "--nodes", "n2")
    project.do("wait", queued)
    assert project.beginnings(queued) == ["n1 VERSION at 0", "n2 VERSION at 2"]
    assert (n2.home / f"rankdeck/project/.rankdeck/runs/{queued}/own").read_text() == "10"
    project.do("run", "train", "--", "--to=2")
    assert "may begin anew" in lab.rankdeck("resume", "--nodes", "n2").stderr


@pytest.mark.slow
def test_a_restart_does_not_leave_a_plain_runs_save_behind(make_lab):
    lab = make_lab(2)
    project = Counting(lab, shared=["out/"])
    run = project.do("run", "train", "-d", "--nodes", "n1")
    project.await_run(lambda run: run["saves"])
    assert f"rankdeck resume {run}" in lab.rankdeck("restart", run, "--nodes", "n2").stderr
    assert project.finish(run)["attempt"] == 1


@pytest.mark.slow
def test_a_spread_run_goes_back_to_the_node_where_it_first_trained(lab):
    project = Counting(lab, shared=["out/"], restarts=1)
    lab.project({"train.py": f"open('starts', 'a').write('x'){COUNTING}"})
    project.do("run", "train", "-d", "--spread", "--sweep", "to=5,6,7")
    wait_until(lambda: all(run["saves"] for run in project.runs()))
    by_node = {run["nodes"][0]: run["id"] for run in project.runs()}
    run = by_node["n1"]
    project.do("stop", by_node["n2"])
    project.do("stop", run)
    project.do("resume", run, "--nodes", "n2,n3")
    project.await_log(lab["n2"], "waiting", run)
    project.do("stop", run)
    project.do("resume", by_node["n2"], "--nodes", "n2,n3")
    project.await_log(lab["n2"], "began VERSION at 3", by_node["n2"])
    project.do("resume", run, "--nodes", "n1,n2,n3")
    project.await_log(lab["n1"], "began VERSION at 3", run)
    assert project.finish(run)["state"] == "succeeded"
    assert project.beginnings(run) == ["n1 VERSION at 0", "n2 VERSION at 3", "n1 VERSION at 3"]
    assert (lab["n1"].home / f"rankdeck/project/.rankdeck/runs/{run}/starts").read_text() == "xxx"


@pytest.mark.slow
def test_nodes_that_share_a_workdir_leave_each_others_files_alone(make_lab):
    lab = make_lab(1)
    nodes = {name: {"host": "n1"} for name in "ab"}
    project = Counting(lab, nodes=nodes, shared=["out/"], restarts=1)
    run = project.do("run", "train", "-d", "--spread")
    (first,) = project.await_run(lambda run: run["saves"])["nodes"]
    assert project.finish(run)["attempt"] == 1
    project.do("resume", run, "--nodes", "ab".replace(first, ""), "--", "--to=6")
    assert project.finish(run)["state"] == "succeeded" and "began VERSION at 5" in project.log(lab["n1"])
    assert project.finish(project.do("run", "train", "-d", "--from", run))["state"] == "succeeded"
    assert not list(lab["n1"].home.glob("rankdeck/project/.rankdeck/runs/*/.rankdeck/kept"))
