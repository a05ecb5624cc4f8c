"""What releases stored, and what their keepers say, as recorded in tests/data."""

import json
from pathlib import Path

from tests.lab import wait_until

RECORDED = Path(__file__).parents[1] / "data/run-v1"
QUEUE = RECORDED.with_name("queue-65870bb")
"""The homes of two nodes and an operator, after a power cut. One run had failed, one trained, one was cancelled, and
two waited. `runs.json` is what that commit printed just before."""
STATE = ".local/state/rankdeck/recorded/runs"
# A keeper of format 1 as far as an operator can tell: its lock, and its answers on its control socket.
OLD_KEEPER = """
import fcntl, json, os, socket, sys

os.chdir(sys.argv[1])
fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_EX)
ended, live = open("record.json").read(), sys.argv[2]
open("record.json", "w").write(live)
control, watchers = socket.socket(socket.AF_UNIX), []
control.bind("control")
control.listen()
while True:
    watchers.append(connection := control.accept()[0])
    request = json.loads(connection.makefile().readline())
    if request["do"] == "stop":
        assert request["grace"] == 5 and not request["superseded"]
        open("record.json", "w").write(ended)
        connection.sendall(b"true\\n")
        break
    connection.sendall(live.encode() if request["do"] == "watch" else b'[[0, "train.py:1 in <module>"]]\\n')
"""


def restore(lab):
    lab.project({"cluster.toml": (RECORDED / "cluster.toml").read_text()})
    for path in RECORDED.glob("runs/*/*"):
        lab[path.parent.suffix[1:]].write(f"{STATE}/{path.parent.name}/{path.name}", path.read_bytes())


def test_a_stored_run_and_its_config_open_whole(make_lab):
    lab = make_lab(2)
    restore(lab)
    (then,) = json.loads((RECORDED / "runs.json").read_text())["runs"]
    (now,) = json.loads(lab.rankdeck("runs", "--json", check=True).stdout)["runs"]
    assert {key: now[key] for key in then if key != "findings"} == {key: then[key] for key in then if key != "findings"}
    assert [(found["id"], found["node"], found["evidence"]) for found in now["findings"]] == [
        (found["id"], found["node"], found["evidence"]) for found in then["findings"]
    ]
    lines = lab.rankdeck("logs", "--rank", "1", check=True).stdout.splitlines()
    assert lines[:2] == ["n2 1 | training: restarts 0, world 2", "n2 1 | 2/2"]
    assert lines[-2:] == ["n2 1 | ValueError: bad batch", "n2 1 | training: restarts 1, world 2"]


def test_an_older_keeper_can_be_read_and_stopped(make_lab):
    lab = make_lab(2)
    restore(lab)
    folder = f"{STATE}/{next(RECORDED.glob('runs/*.n1')).name}"
    keeper = lab["n1"].popen("python3", "-c", OLD_KEEPER, folder, (RECORDED / "live-n1.json").read_text())
    wait_until((lab["n1"].home / folder / "control").exists)
    assert "train.py:1" in lab.rankdeck("stacks", check=True).stdout
    assert "is stopped" in lab.rankdeck("stop", check=True).stderr
    assert keeper.wait(60) == 0


def test_a_stored_queue_goes_on_with_its_frozen_code(make_lab):
    lab = make_lab(2)
    for host in (lab.operator, *lab.hosts):
        host.write("home.tar.gz", (QUEUE / f"{host.name}.tar.gz").read_bytes())
        host.run("tar", "xpf", "home.tar.gz")
    lab.operator.write("project/train.py", "raise SystemExit('not the frozen code')")
    # Each run has its name as its one argument. The newest comes first.
    states = {"last": "succeeded", "next": "succeeded", "cancel": "stopped", "hold": "failed", "fail": "failed"}
    then = dict(zip(states, json.loads((QUEUE / "runs.json").read_text())["runs"], strict=True))

    lab.rankdeck("wait", then["last"]["id"], check=True)
    now = dict(zip(states, json.loads(lab.rankdeck("runs", "--json", check=True).stdout)["runs"], strict=True))
    assert {name: run["state"] for name, run in now.items()} == states
    for name in ("fail", "cancel"):
        assert {key: now[name][key] for key in then[name] if key != "findings"}.items() <= then[name].items()
    assert now["fail"]["findings"][0]["summary"] == then["fail"]["findings"][0]["summary"]
    again = lab.rankdeck("retry", then["cancel"]["id"], check=True).stdout.strip()
    lab.rankdeck("wait", again, check=True)
    for run, name in ((again, "cancel"), (then["next"]["id"], "next")):
        assert f"frozen code runs {name}" in lab.rankdeck("logs", run, check=True).stdout
