"""The facts of a CUDA build, read from a stand-in for torch that loads a small libnccl."""

import json
import subprocess
import sys

from rankdeck.runner.agent.machine.facts.packages import TorchFacts
from rankdeck.runner.rank.probes import torch_facts

TORCH = """
import ctypes, warnings
from types import SimpleNamespace as Space
ctypes.CDLL("./libnccl.so.2")
__version__, version = "2.8.0+cu128", Space(cuda="12.8", hip=None)
_C = Space(_cuda_getArchFlags=lambda: "sm_90 sm_120")
cuda = Space(nccl=Space(version=lambda: (2, 27, 3)), is_available=lambda: warnings.warn("CUDA unknown error"))
"""


def test_the_nccl_that_is_really_loaded_and_cudas_complaint(tmp_path):
    (tmp_path / "nccl.c").write_text("int ncclGetVersion(int *code) { *code = 22105; return 0; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libnccl.so.2", "nccl.c"], cwd=tmp_path, check=True)
    for folder in ("torch/distributed", "nvidia_nccl_cu12-2.27.3.dist-info"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "torch/__init__.py").write_text(TORCH)
    output = subprocess.check_output([sys.executable, "-m", torch_facts.__name__], cwd=tmp_path, text=True)
    facts = json.loads(output.partition(torch_facts.MARKER)[2])
    assert (facts["cuda"], facts["architectures"]) == ("12.8", "sm_90 sm_120")
    assert (facts["nccl"], facts["nccl_loaded"]) == ("2.27.3", "2.21.5")
    assert facts["nccl_library"] == str(tmp_path / "libnccl.so.2")
    assert "nvidia_nccl_cu12-2.27.3" in facts["nccl_packages"]
    assert facts["cuda_error"] == "CUDA unknown error" and "unanswered" not in facts


def test_what_a_torch_cannot_answer_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", object())
    facts = TorchFacts.from_stored(torch_facts.collect())
    assert facts.python and not facts.version and "`architectures` raised AttributeError" in facts.unanswered
