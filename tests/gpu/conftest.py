"""`make test-gpu`: what only a real GPU can show. It needs no root, and uses this machine's first GPU.

With RANKDECK_TEST_GPU=cpu the same jobs run on the CPU and Gloo. That tries the tests themselves, and proves nothing
about a GPU.
"""

import os
import subprocess
import sys

import pytest

from rankdeck.runner.agent.machine.gpus import Gpus

from .two_nodes import TwoNodes


@pytest.fixture(scope="session")
def device():
    if os.environ.get("RANKDECK_TEST_GPU") == "cpu":
        return "cpu"
    if not Gpus().read():
        pytest.skip("this machine has no NVIDIA GPU, so nothing was tested on one")
    # In another process, so that this one holds none of the GPU's memory.
    if subprocess.run([sys.executable, "-c", "import torch; torch.zeros(1).cuda()"]).returncode:
        pytest.fail(f"there is a GPU, but the torch of {sys.executable} cannot use it; `rankdeck doctor` says why")
    return "cuda"


@pytest.fixture
def cluster(device, tmp_path):
    nodes = TwoNodes(tmp_path, device)
    yield nodes
    nodes.rankdeck("stop", check=False)
