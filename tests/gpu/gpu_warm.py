"""Ranks that are forked from the waiting Python can use the GPU, and that Python never holds one."""

import re

import psutil
import pytest

from rankdeck.runner.agent.machine.gpus import Gpus

SCRIPT = """
import os, sys, time
import torch, sklearn as mark
{more}

drawn = torch.rand(1, device=sys.argv[1]).item()
print(f"imported by {{mark.PID}}, drew {{drawn}} in {{os.getpid()}}")
time.sleep(600)
"""


def start(cluster, more=""):
    packages = cluster.folder / "site-packages"
    packages.mkdir()
    # Made-up packages take the names of ones that are imported ahead.
    (packages / "sklearn.py").write_text("import os; PID = os.getpid()")
    (packages / "peft.py").write_text(f"import torch; torch.zeros(1, device={cluster.device!r})")
    cluster.configure(["train.py", cluster.device], SCRIPT.format(more=more), env={"PYTHONPATH": str(packages)})
    cluster.rankdeck("run", "--detach")


@pytest.mark.parametrize("more", ["", "import peft", "import bitsandbytes"])
def test_cuda_starts_in_forked_ranks_also_after_an_import_that_uses_it(cluster, more):
    start(cluster, more)
    cluster.await_log("drew", 2)
    cluster.rankdeck("restart")
    importers, numbers, ranks = zip(
        *re.findall(r"by (\d+), drew (\S+) in (\d+)", cluster.await_log("drew", 4)), strict=True
    )
    assert set(importers).isdisjoint(ranks), cluster.newest_run()["findings"]
    assert len(set(importers)) == 2 and len(set(numbers)) == 4
    on_gpus = {process.pid for gpu in Gpus().read() for process in gpu.processes or ()}
    for pid in map(int, importers):
        assert pid not in on_gpus
        assert not [area for area in psutil.Process(pid).memory_maps() if re.match("/dev/(nvidia|dxg)", area.path)]
