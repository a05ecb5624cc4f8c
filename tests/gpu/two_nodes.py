"""A project whose two nodes are both this machine, and share its first GPU."""

import json
import subprocess
import sys
from pathlib import Path

import tomli_w

from tests.lab import wait_until


class TwoNodes:
    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.backend = "nccl" if device == "cuda" else "gloo"

    def configure(self, command, script="", nodes=("a", "b"), **job):
        # NCCL refuses two ranks on one GPU, unless their NCCL_HOSTID makes them two hosts.
        gpus = [0] if self.device == "cuda" else []
        config = {
            "defaults": {"local": True, "python": sys.executable},
            "nodes": {name: {"gpus": gpus, "env": {"NCCL_HOSTID": name, "OMP_NUM_THREADS": "1"}} for name in nodes},
            "jobs": {"train": {"command": [str(word) for word in command], **job}},
        }
        (self.folder / "cluster.toml").write_text(tomli_w.dumps(config))
        (self.folder / "train.py").write_text(script)

    def rankdeck(self, *words, check=True):
        """Run a command, and return all that it printed."""
        argv = [Path(sys.executable).with_name("rankdeck"), *words]
        done = subprocess.run(argv, cwd=self.folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout if "--json" in words else done.stdout + done.stderr

    def await_log(self, text, count):
        def log():
            printed = self.rankdeck("logs", check=False)
            return printed if printed.count(text) >= count else None

        return wait_until(log, 90, f"{text!r} in the log")

    def newest_run(self):
        return json.loads(self.rankdeck("runs", "--json"))["runs"][0]

    def metrics(self):
        return [json.loads(line) for line in (self.folder / "output/metrics.jsonl").read_text().splitlines()]
