"""The queue, sweeps and their results, on SSH hosts."""

import json
import shutil
import signal

import pytest

from tests.lab import wait_until

from .project import Project, processes, read_until

# A run ends when `~/end-TAG` or `~/end` appears on its node, with the status that is in it.
GATED = """
import json, os, sys, time

flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])
tag = flags.get("tag", "")
open("out.txt", "w").write(f"{tag} VERSION")
print("began", json.dumps({**flags, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "token": os.environ.get("TOKEN")}))
print(f"step 1 loss {flags.get('lr', 1)} eval_loss {1 / float(flags.get('lr', 1))}")
while not (gates := [path for path in map(os.path.expanduser, (f"~/end-{tag}", "~/end")) if os.path.exists(path)]):
    time.sleep(0.02)
if os.path.exists(os.path.expanduser("~/broken")):
    open(os.path.abspath("missing"))
sys.exit(3 if "fail" in tag else 0)
"""
ONLY_SSH = """table inet filter { chain input { type filter hook input priority 0; policy drop;
iif lo accept; ct state established,related accept; tcp dport 22 accept; }; }"""


class Queue(Project):
    def __init__(self, lab, **job):
        super().__init__(lab, GATED, launcher="env", **job)

    def add(self, tag, *options, **more):
        arguments = ["--", f"--tag={tag}"] if tag else []
        return self.lab.rankdeck("run", "-d", *options, *arguments, check=True, **more).stdout.strip()

    def begun(self, host):
        """What each run that has started on `host` printed first, in the order of their starts."""
        lines = sorted(line for line in self.log(host).splitlines() if " began " in f" {line}".replace("|", " "))
        return [json.loads(line.partition("began ")[2]) for line in lines]

    def tags(self, host):
        return [begun.get("tag") for begun in self.begun(host)]

    def await_tags(self, host, *tags):
        wait_until(lambda: len(self.tags(host)) >= len(tags), what=f"{tags} on {host.name}")
        assert self.tags(host) == list(tags)

    def end(self, tag=None):
        for host in self.lab.hosts:
            host.write(f"end-{tag}" if tag else "end", "")

    def reasons(self):
        return {run["id"]: run["waiting"] for run in json.loads(self.lab.rankdeck("queue", "--json").stdout)["runs"]}

    def show(self, run):
        return json.loads(self.lab.rankdeck("show", run, "--json", check=True).stdout)["runs"][0]


def test_runs_take_their_turns_with_the_operator_gone(make_lab):
    lab = make_lab(2)
    project, (n1, n2) = Queue(lab), lab.hosts
    plain = project.add("plain", "--nodes", "n1")
    both = project.add("both", "--queue", "--name", "the big one")
    small = project.add("small", "--queue", "--nodes", "n2")
    lab.project({"train.py": GATED.replace("VERSION", "edited")})
    failing = project.add("fail", "--queue", "--nodes", "n1")
    after_failure = project.add("never", "--after", failing, "--nodes", "n2")
    after_success = project.add("last", "--after", small, "--nodes", "n1")
    dropped = project.add("dropped", "--queue")
    assert project.reasons() == {
        both: f"n1 is held by {plain}",
        small: "earlier runs go first",
        failing: "earlier runs go first",
        after_failure: f"it follows {failing}",
        after_success: f"it follows {small}",
        dropped: "earlier runs go first",
    }
    lab.rankdeck("stop", dropped[-4:], check=True)
    lab.rankdeck("queue", "--first", failing, check=True)
    assert len(processes(n1, "queue.main")) == 1
    lab.operator.cut()
    project.end()
    project.await_tags(n1, "plain", "fail", "both", "last")
    project.await_tags(n2, "both", "small")
    project.await_nothing_left()
    lab.operator.mend()
    runs = {run["id"]: run for run in project.runs()}
    states = {run: runs[run]["state"] for run in (both, failing, after_failure, dropped)}
    assert states == {both: "succeeded", failing: "failed", after_failure: "stopped", dropped: "stopped"}
    assert runs[after_failure]["findings"][0]["summary"] == f"it was to follow {failing}, which failed"
    assert runs[both]["name"] == "the big one"
    again = lab.rankdeck("retry", both, check=True).stdout.strip()
    assert lab.rankdeck("wait", again).returncode == 0
    assert lab.rankdeck("wait", failing).returncode == 1
    for run, content in ((again, "both VERSION"), (failing, "fail edited")):
        lab.rankdeck("pull", "--run", run, check=True)
        assert (project.folder / "pulled" / run / "n1/out.txt").read_text() == content


@pytest.mark.parametrize("firewall", [pytest.param("", marks=pytest.mark.slow), ONLY_SSH], ids=["direct", "tunnel"])
def test_a_spread_sweep_goes_on_without_its_first_node_and_nothing_runs_twice(lab, firewall):
    project, (n1, n2, n3) = Queue(lab), lab.hosts
    project.config["tunnel"] = "auto"
    project.save()
    n2.firewall(firewall)
    keys = [(host.home / ".ssh/authorized_keys").read_text() for host in lab.hosts]
    sweep = project.add("", "--spread", "--sweep", "lr=4,2,1", "--sweep", "seed=1,2,3")
    wait_until(lambda: all(project.begun(host) for host in lab.hosts))
    lab.operator.cut()
    n1.power_off()
    project.end()
    wait_until(lambda: sum(len(project.begun(host)) for host in lab.hosts) == 9)
    project.await_nothing_left([n2, n3])
    n1.power_on()
    lab.operator.mend()
    result = lab.rankdeck("wait", sweep)
    assert result.returncode == 1 and "8 succeeded, 1 failed" in result.stderr
    project.await_nothing_left()
    assert len({(begun["lr"], begun["seed"]) for host in lab.hosts for begun in project.begun(host)}) == 9
    assert len(project.begun(n1)) == 1
    assert len(lab.rankdeck("retry", sweep, check=True).stdout.split()) == 1
    assert lab.rankdeck("wait", sweep).returncode == 0
    best = json.loads(lab.rankdeck("compare", "--by", "eval_loss", "--json", check=True).stdout)["runs"]
    assert [run["value"] for run in best[:3]] == [0.25] * 3 and best[-1]["settings"]["lr"] == "1"
    assert "never pulled" in lab.rankdeck("clean", sweep, "--yes", check=True).stdout
    assert project.runs() == []
    project.await_nothing_left()
    assert [(host.home / ".ssh/authorized_keys").read_text() for host in lab.hosts] == keys
    assert not [path for host in lab.hosts for path in host.home.glob("rankdeck/project/.rankdeck/runs/*")]


def test_a_waiting_run_survives_a_reboot_and_its_secrets_are_never_on_disk(make_lab):
    lab = make_lab(1)
    project, (node,) = Queue(lab, pass_env=["TOKEN"]), lab.hosts
    secret = {"env": {"TOKEN": "hunter2-hunter2"}}
    project.add("first", "--queue")
    with_secret = project.add("secret", "--queue", **secret)
    project.add("plain", "--queue")
    project.await_tags(node, "first")
    node.power_off()
    assert not [path for path in node.home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    node.power_on()
    project.end()
    assert "n1 has lost its secrets" in project.reasons()[with_secret]
    project.await_tags(node, "first", "plain")
    assert "needs TOKEN" in lab.rankdeck("queue", "--resume").stderr
    lab.rankdeck("queue", "--resume", check=True, **secret)
    project.await_tags(node, "first", "plain", "secret")
    assert project.begun(node)[-1]["token"]
    project.await_nothing_left()


def test_gpus_are_leased_across_projects_and_shared_by_what_runs_declare(make_lab):
    lab = make_lab(1)
    project, (node,) = Queue(lab, gpu_memory="6GiB"), lab.hosts
    node.gpus("desktop")
    stranger = node.popen("sleep", "600")
    inside = int(node.run("pgrep", "sleep").stdout)
    node.gpu_state(compute=[(0, inside, 14 << 30)])
    sweep = project.add("", "--sweep", "tag=a,b,c", "--force")
    assert "is filled by sleep" in next(iter(project.reasons().values()))
    node.gpu_state()
    stranger.kill()
    wait_until(lambda: len(project.tags(node)) == 2)
    shutil.copytree(project.folder, other := lab.operator.home / "other", ignore=shutil.ignore_patterns(".rankdeck"))
    lab.operator.root("chown", "-R", "ops", "/home/ops/other")
    project.add("other", "--queue", "--force", cwd=f"/home/ops/{other.name}")
    assert len(project.reasons()) == 1 and len(project.tags(node)) == 2
    assert "Stopped 3 runs" in lab.rankdeck("stop", sweep, check=True).stderr
    wait_until(lambda: "other" in project.tags(node))
    assert sorted(project.tags(node)) == ["a", "b", "other"]


@pytest.mark.slow
def test_a_sweep_that_keeps_failing_pauses_and_ctrl_c_stops_the_rest(make_lab):
    lab = make_lab(1)
    project, (node,) = Queue(lab, on_event="touch ~/$RANKDECK_EVENT"), lab.hosts
    node.write("broken", "")
    for tag in "abc":
        project.end(tag)
    attached = lab.rankdeck_process("run", "--sweep", "tag=a,b,c,d,e")
    assert "FileNotFoundError" in read_until(attached, "its sweep is paused")
    assert project.tags(node) == ["a", "b", "c"]
    wait_until((node.home / "sweep-paused").exists)
    lab.rankdeck("queue", "--resume", check=True)
    read_until(attached, "tag=d trains on n1")
    attached.send_signal(signal.SIGINT)
    assert attached.wait(60) == 130
    assert [run["state"] for run in project.runs()] == ["stopped"] * 2 + ["failed"] * 3
    project.await_nothing_left()


@pytest.mark.slow
def test_a_full_disk_only_delays_the_runs_that_wait(make_lab):
    lab = make_lab(1)
    project, (node,) = Queue(lab), lab.hosts
    state = "/home/ops/.local/state/rankdeck/.machines"
    node.run("mkdir", "-p", state)
    node.root("mount", "-t", "tmpfs", "-o", "size=1m,uid=4242", "small", state)
    sweep = project.add("", "--sweep", "tag=a,b,c,d")
    project.await_tags(node, "a")
    node.run("sh", "-c", f"cat /dev/zero > {state}/filler", check=False)
    project.end()
    wait_until(lambda: all("cannot write its queue" in why for why in project.reasons().values()))
    node.run("rm", f"{state}/filler")
    assert lab.rankdeck("wait", sweep).returncode == 0
    assert project.tags(node) == list("abcd")


@pytest.mark.slow
def test_a_node_that_was_off_learns_from_any_operator_that_its_run_will_not_come(make_lab):
    lab = make_lab(2)
    project, (n1, n2) = Queue(lab), lab.hosts
    earlier = project.add("fail", "--nodes", "n2")
    follower = project.add("never", "--after", earlier, "--nodes", "n1")
    n1.power_off()
    n2.write("end", "")
    project.await_nothing_left([n2])
    n1.power_on()
    wait_until(lambda: project.show(follower)["state"] == "stopped")
    project.await_nothing_left()


def test_a_retry_keeps_to_its_own_code_when_another_job_syncs_newer(make_lab):
    lab = make_lab(1)
    script = "import helper\n" + GATED.replace('"began"', 'helper.WORD, "began"')
    project, (node,) = Project(lab, script, files={"helper.py": "WORD = 'old'"}, launcher="env", restarts=1), lab.hosts
    lab.rankdeck("run", "-d", "--", "--tag=fail", check=True)
    wait_until(lambda: list(node.home.glob(".local/state/rankdeck/*/runs/*/pipes/sources/train.py")))
    lab.project({"helper.py": "WORD = 'newer'", "train.py": "raise SystemExit('newer')"})
    lab.rankdeck("sync", check=True)
    node.write("end", "")
    project.await_state("failed")
    assert project.log(node).count("old began") == 2 and "newer" not in project.log(node)
