"""What is installed in a node's training Python: torch, and the packages that a job needs."""

import contextlib
import dataclasses
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...base import codec
from ...base.wire import Refusal
from ...model.spec import NodeSpec
from .. import as_rank

_MARKER = "rankdeck-packages:"
_TIMEOUT = 60
_FIND = """
import importlib.machinery, importlib.util, sys
def found(module):
    top, *inner = module.split(".")
    spec = importlib.util.find_spec(top)
    for part in inner:
        folders = spec and spec.submodule_search_locations
        spec = folders and importlib.machinery.PathFinder.find_spec(part, list(folders))
    return bool(spec)
"""
_HAS_MODULE = _FIND + "sys.exit(0 if found(sys.argv[1]) else 3)"
# `packages_distributions` reads every package's list of files, so it is kept for names that need it.
_LIST = (
    _FIND
    + """
import functools, json, re
from importlib import metadata
modules, wanted = json.loads(sys.argv[1])
owners = functools.cache(metadata.packages_distributions)
def version(name):
    try: return metadata.version(name)
    except Exception: return None
missing = [module for module in modules if not found(module)]
for module in set(modules) - set(missing):
    wanted += [module] if version(module) else owners().get(module, [])[:1]
versions = {re.sub("[-_.]+", "-", name).lower(): version(name) for name in wanted}
print(sys.argv[2] + json.dumps({"missing": missing, "versions": versions}))
"""
)


@dataclass(frozen=True)
class TorchFacts:
    """The answers of `rank.torch_facts`. One that is unknown, or does not apply to this build, is empty.

    `nccl` is the version that torch was built with, and `nccl_loaded` that of `nccl_library`.
    `unanswered` has a line for each question that this torch could not answer.
    """

    python: str = ""
    version: str = ""
    cuda: str = ""
    hip: str = ""
    architectures: str = ""
    nccl: str = ""
    nccl_library: str = ""
    nccl_loaded: str = ""
    nccl_packages: str = ""
    import_error: str = ""
    cuda_error: str = ""
    unanswered: str = ""

    @classmethod
    def from_stored(cls, stored: Mapping[str, str]) -> "TorchFacts":
        """Read the form that ranks send and `Record.torch` keeps, in which `version` is called `torch`."""
        known = {field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored}
        return cls(**{**known, "version": stored.get("torch", "")})


@dataclass(frozen=True)
class Packages:
    """Which of a job's packages are installed.

    `missing` modules cannot be imported. `versions` has normalised names, and None for what is not installed.
    """

    missing: tuple[str, ...] = ()
    versions: dict[str, str | None] = field(default_factory=dict)


def packages(node: NodeSpec, env: dict[str, str], modules: tuple[str, ...], distributions: tuple[str, ...]) -> Packages:
    argv = [node.python, "-c", _LIST, codec.dumps((modules, distributions)).decode(), _MARKER]
    said = b"".join(output.data for output in as_rank.run_in_project(node, argv, env, _TIMEOUT) if output)
    if answers := codec.reports(Packages, said, _MARKER):
        return answers[0]
    raise Refusal(said.decode(errors="replace").strip()[-300:] or f"{node.python} did not answer.")


def has_module(python: str, workdir: Path, environment: dict[str, str], module: str) -> bool | None:
    """Whether `python -m` would find `module`. Python is asked only if no file shows it, as a hook may supply it."""
    stem = module.replace(".", "/")
    folders = [workdir / entry for entry in ("", *environment["PYTHONPATH"].split(os.pathsep))]
    folders += Path(python).parent.parent.glob("lib/python3*/site-packages")
    if any(os.path.exists(folder / name) for folder in folders for name in (stem, f"{stem}.py")):
        return True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(
            [python, "-c", _HAS_MODULE, module],
            cwd=workdir if workdir.is_dir() else "/",
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
        )
        return {0: True, 3: False}.get(answer.returncode)
    return None
