"""Users' own scripts resume with no shared disk."""

import re

import pytest

from tests.lab import wait_until

from . import resuming
from .podman import give_podman
from .project import ORDERS, PLAIN, Project, order

slow = pytest.mark.slow
SAVING = f"""{ORDERS}
def save(text, path="out/model.pt"):
    os.makedirs("out", exist_ok=True)
    with open(path, "w") as file:
        file.write(text)

print("found", open("out/model.pt").read() if os.path.exists("out/model.pt") else "nothing", "in attempt", RESTARTS + 1)
{PLAIN}"""


def saved(host, path="out/model.pt"):
    file = host.home / "rankdeck/project" / path
    return file.read_text() if file.exists() else None


def steps(project, host, words):
    return [int(step) for step in re.findall(rf"{words} (\d+)\.", project.log(host))]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("script", "shared"),
    [
        pytest.param(resuming.PLAIN_LOOP, "snapshot.pt", id="plain loop"),
        pytest.param(resuming.DISTRIBUTED_CHECKPOINT, "out/", id="distributed checkpoint", marks=slow),
        pytest.param(resuming.HUGGING_FACE, "out/", id="Trainer", marks=slow),
        pytest.param(resuming.LIGHTNING, "out/", id="Lightning", marks=slow),
    ],
)
def test_all_ranks_resume_at_the_last_save_after_the_first_node_loses_power(lab, script, shared):
    project = Project(lab, script, shared=[shared], restarts=2, min_nodes=2, node_timeout=5)
    lab.rankdeck("run", "--detach", check=True)
    wait_until(lambda: 60 in steps(project, lab["n1"], "saved"), 300, "three saves")
    before = project.record(lab["n1"])["saved_at"] or 0
    wait_until(lambda: all((project.record(host)["saved_at"] or 0) > before for host in lab.hosts), 60, "the copies")
    lab["n1"].power_off()
    for host in lab.hosts[1:]:
        project.await_log(host, "world 2 starts at")
    (resumed,) = {step for host in lab.hosts[1:] for step in steps(project, host, "world 2 starts at")}
    assert resumed in steps(project, lab["n1"], "saved") and resumed >= 40
    wait_until(lambda: resumed + 20 in steps(project, lab["n2"], "saved"), 120, "training to go on")


def test_a_node_that_was_cut_off_joins_at_the_next_save_and_the_last_save_outlives_the_run(lab):
    project = Project(lab, SAVING, launcher="env", shared=["out"], restarts=3, min_nodes=2, node_timeout=4)
    project.start()
    order(lab["n1"], "save('one')")
    wait_until(lambda: all(saved(host) == "one" for host in lab.hosts))
    wait_until(lambda: project.runs()[0]["save"]["holders"] == ["n1", "n2", "n3"])
    lab["n1"].cut()
    order(lab["n1"], "save('astray')")
    project.await_training(2, lab.hosts[1:])
    lab["n1"].mend()
    project.await_record(lab["n1"], hears=["n2", "n3"], phase="waiting")
    order(lab["n2"], "save('two')")
    wait_until(lambda: "in attempt 3" in project.log(lab["n1"]), 60, "n1 to join")
    project.await_training(3)
    assert all("found two in attempt 3" in project.log(host) for host in lab.hosts)
    assert [path.read_text() for path in lab["n1"].home.glob("rankdeck/*/.rankdeck/kept/*/out/*")] == ["astray"]
    assert [found["id"] for found in project.runs()[0]["findings"]] == ["node-lost", "shared-kept-aside"]
    order(lab["n1"], "signal.signal(signal.SIGTERM, lambda *_: (save('on stop'), sys.exit())); print('armed')")
    project.await_log(lab["n1"], "armed")
    lab.rankdeck("stop", check=True)
    assert [saved(host) for host in lab.hosts] == ["on stop"] * 3
    project.await_nothing_left()


def test_a_local_node_passes_its_checkpoint_on_and_a_save_cut_short_replaces_nothing(make_lab):
    lab = make_lab(1)
    nodes = {"n1": {}, "op": {"local": True}}
    project = Project(lab, SAVING, nodes, {"out/model.pt": "the first"}, launcher="env", shared=["out"], restarts=1)
    project.start()
    assert "found the first" in project.log(lab["n1"])
    order(lab["op"], "f = open('out/model.pt', 'w'); f.write('th'); f.flush(); time.sleep(3); os.kill(os.getpid(), 9)")
    project.await_training(2)
    assert all("found the first in attempt 2" in project.log(lab[name]) for name in nodes)
    for name in nodes:
        order(lab[name], "RANK and save('the last'); sys.exit()")
    project.await_state("succeeded")
    assert saved(lab["n1"]) == (project.folder / "out/model.pt").read_text() == "the last"


@slow
def test_ranks_in_containers_save_and_resume_alike(make_lab):
    lab = make_lab(2)
    for host in lab.hosts:
        give_podman(lab, host)
    script = SAVING.replace("~/order", "order")
    project = Project(lab, script, launcher="env", container="localhost/trainer", shared=["out"], restarts=1)
    project.start()
    orders = lab["n1"].home / "rankdeck/project/order"
    orders.write_text("save('whole')\n")
    wait_until(lambda: saved(lab["n2"]) == "whole")
    orders.write_text("f = open('out/model.pt', 'w'); f.write('ha'); f.flush(); time.sleep(4); os._exit(1)\n")
    project.await_training(2)
    assert all("found whole in attempt 2" in project.log(host) for host in lab.hosts)
    lab.rankdeck("stop", check=True)


def test_a_full_disk_is_named_and_costs_neither_the_run_nor_a_whole_save(make_lab):
    lab = make_lab(2)
    lab["n2"].run("mkdir", "/home/ops/rankdeck")
    lab["n2"].root("mount", "-t", "tmpfs", "-o", "size=2m,uid=4242", "tmpfs", "/home/ops/rankdeck")
    project = Project(lab, SAVING, launcher="env", shared=["out"])
    project.start()
    on_n2 = lab["n2"].inside("/home/ops/rankdeck/project/out/model.pt")
    order(lab["n1"], "save('small')")
    wait_until(on_n2.exists)
    order(lab["n1"], "save('x' * 3_000_000)")
    finding = project.await_finding("shared-copy-failed")
    assert finding["node"] == "n2" and "the disk is full" in finding["summary"] and on_n2.read_text() == "small"
    lab["n2"].root("mount", "-o", "remount,size=20m", "/home/ops/rankdeck")
    wait_until(lambda: len(on_n2.read_text()) == 3_000_000)
    run = project.await_run(lambda run: not run["findings"])
    assert run["state"] == "running"


@pytest.mark.slow
def test_without_shared_uneven_checkpoints_are_warned_of_and_lead_the_findings_of_a_failure(make_lab):
    lab = make_lab(2)
    project = Project(lab, SAVING, launcher="env", restarts=1)
    project.start()
    order(lab["n2"], "save('everywhere', 'rank1.pt')")
    order(lab["n1"], "save('everywhere', 'rank0.pt'); save('here only'); time.sleep(0.5); sys.exit(1)")
    project.await_training(2)
    assert project.await_finding("checkpoint-not-shared")["severity"] == "warning"
    order(lab["n2"], "raise RuntimeError('the ranks are at different steps')")
    first = project.await_state("failed")["findings"][0]
    assert first["id"] == "checkpoint-not-shared" and first["fix"].endswith('shared = ["out/"]')
    assert 'shared = ["out/"]' in lab.rankdeck("run", "--detach", check=True).stderr
    lab.rankdeck("stop", check=True)
    project.config["jobs"]["train"]["shared"] = ["out/"]
    project.save()
    run = project.start()
    assert "found here only" in project.log(lab["n2"], run) and not project.runs()[0]["findings"]
