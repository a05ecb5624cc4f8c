"""Each package that is imported ahead, the real one, leaves a forked rank as it leaves a fresh one."""

import json
import subprocess
import sys

import pytest

from rankdeck.runner.rank.start.leading_imports import PACKAGES

pytestmark = pytest.mark.torch

USUAL = """
import torch, torch._dynamo, torch.distributed.fsdp, torch.distributed.checkpoint, torch.utils.tensorboard
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
import peft, accelerate, datasets, huggingface_hub, safetensors.torch, tokenizers
import numpy, pandas, sympy, PIL.Image, yaml, tqdm.auto, psutil
"""
OTHERS = """
import scipy.stats, sklearn.metrics, sklearn.model_selection, einops
from trl import SFTConfig, DPOConfig
"""
VISION = "import torch, torchvision.transforms, torchvision.models, torchvision.datasets\n"
INSTALLED_FOR_OTHERS = ["scipy", "scikit-learn", "joblib", "cloudpickle", "threadpoolctl", "narwhals", "einops", "trl"]
HELPERS = ["optree", "opt-einsum", "gmpy2", "sentencepiece", "brotli", "zstandard"]

# Prints what the modules hold: a number from each generator, and each path that lies in the project.
OBSERVER = """
import gc, json, os, pathlib, random, sys
import numpy.random, torch
is_warm = gc.get_freeze_count() > 0
drawn, paths = {}, {}
for name, module in list(sys.modules.items()):
    for key, value in list(vars(module).items()) if issubclass(type(module), type(sys)) and name != "__main__" else ():
        if issubclass(type(value), (random.Random, numpy.random.RandomState, numpy.random.Generator)):
            drawn[f"{name}.{key}"] = value.random()
        elif type(value) is torch.Generator:
            drawn[f"{name}.{key}"] = torch.rand(1, generator=value, dtype=torch.double).item()
        elif issubclass(type(value), (str, pathlib.Path)) and str(value).startswith(os.environ["PROJECT"]):
            paths[f"{name}.{key}"] = os.path.relpath(value)
if "torch._dynamo" in sys.modules:
    paths["dynamo"] = os.path.relpath(torch._dynamo.config.debug_dir_root)
print("is", json.dumps({"is_warm": is_warm, "drawn": drawn, "paths": paths}))
"""
# Where rich shortens the paths of tracebacks from, and where the docstrings of transformers' own checkout are read.
HARMLESS_PATHS = {"rich._IMPORT_CWD", "transformers.utils.auto_docstring.PATH_TO_TRANSFORMERS"}
# Fails if an import asks for what only a rank knows.
WATCHED_IMPORT = """
import os, re, sys
asked = []
class Environment(type(os.environ)):
    def __getitem__(self, name):
        asked.append(name)
        return super().__getitem__(name)
class Arguments(list):
    def __iter__(self): return asked.append("argv") or super().__iter__()
    def __contains__(self, word): return asked.append("argv") or super().__contains__(word)
    def __getitem__(self, at): return (at != 0 and asked.append("argv")) or super().__getitem__(at)
imports, os.environ.__class__, sys.argv = sys.argv[1], Environment, Arguments(["train.py"])
exec(imports)
own = r"argv|(LOCAL_|NODE_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_.*|TORCHELASTIC_.*|(GLOO|NCCL)_SOCKET_.*"
sys.exit(", ".join(name for name in asked if re.fullmatch(own, name)) or 0)
"""


def check(local, imports, python=sys.executable):
    """Two queued runs, whose folders are not the waiting Python's, draw their own numbers and hold their own paths."""
    env = {"PROJECT": str(local.folder), "PYTHONDONTWRITEBYTECODE": ""}
    local.write(imports + OBSERVER, env=env, python=python)
    first, second = map(json.loads, local.said_in_sweep("n=1,2"))
    (notes,) = (json.loads(path.read_text()) for path in local.notes())
    assert first["is_warm"] and second["is_warm"] and list(notes) == ["trusted"]
    assert first["drawn"] and [name for name, value in first["drawn"].items() if value == second["drawn"][name]] == []
    assert {name for name, path in first["paths"].items() if path.startswith("..")} <= HARMLESS_PATHS
    return first


def assert_asks_for_nothing_of_a_rank(local, imports, python=sys.executable):
    result = subprocess.run([python, "-c", WATCHED_IMPORT, imports], cwd=local.packages, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def install(local, *names):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", local.packages]
    subprocess.run([*pip, *names], check=True, capture_output=True)


def test_every_listed_package_is_tried_here():
    assert [name for name in PACKAGES if f" {name}" not in USUAL + OTHERS + VISION] == []


def test_the_usual_packages(local):
    seen = check(local, USUAL)
    assert {"datasets.fingerprint.fingerprint_rng", "sympy.core.random.rng"} <= set(seen["drawn"])
    assert_asks_for_nothing_of_a_rank(local, USUAL)


@pytest.mark.slow
def test_the_other_packages_and_the_helpers_that_all_of_them_use(local):
    install(local, *INSTALLED_FOR_OTHERS, *HELPERS)
    check(local, USUAL + OTHERS)
    assert_asks_for_nothing_of_a_rank(local, USUAL + OTHERS)


@pytest.mark.slow
def test_torchvision_in_an_older_torch_from_conda(local, conda_python):
    check(local, VISION + "import torch._dynamo\n", conda_python)
    assert_asks_for_nothing_of_a_rank(local, VISION, conda_python)


@pytest.mark.slow
def test_each_run_of_a_sweep_trains_on_its_own_data(local):
    """`datasets` names the cache of a transform that it cannot pickle from a generator of its own."""
    script = """
import gc, os, sys
import datasets

k, unpicklable = int(sys.argv[-1].rpartition("=")[2]), (each for each in ())
rows = datasets.Dataset.from_csv(os.environ["ROWS"]).map(lambda row: {"x": row["x"] * k if unpicklable else 0})
print("is", gc.get_freeze_count() > 0, k, rows[0]["x"])
"""
    (rows := local.packages / "rows.csv").write_text("x\n1\n")
    local.write(script, env={"ROWS": str(rows), "HF_HOME": str(local.folder.parent / "hub")})
    assert sorted(local.said_in_sweep("k=10,1000,7")) == ["True 10 10", "True 1000 1000", "True 7 7"]
