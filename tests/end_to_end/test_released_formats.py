"""What format 1 stored, and what its keepers say, as recorded in tests/data/run-v1."""

import json
from pathlib import Path

from tests.lab import wait_until

RECORDED = Path(__file__).parents[1] / "data/run-v1"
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
