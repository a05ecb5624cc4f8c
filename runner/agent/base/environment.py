"""The variables and limits that training processes start with."""

import os
import resource
from collections.abc import Mapping

from . import places

RUN_MARKER = "RANKDECK_KEEPER"
"""In the environment of every process of a run; its value is the folder of the keeper that owns it."""
_WSL_PROGRAMS = "/usr/lib/wsl/lib"
_MOST_FILES = 1 << 20
# Inherited from a login shell, these would change what torchrun does behind the spec's back.
_MEDDLING = ("PET_", "PYTHON_EXEC", "TORCH_ELASTIC_WORKER_IDENTICAL", "TORCHELASTIC_")
IN_CONTAINER = {"NCCL_CUMEM_HOST_ENABLE": "0"}
"""Before 2.26.5, NCCL's cuMem host allocation fails without SYS_NICE, and reports "out of memory"."""


def in_container() -> bool:
    """Whether the node itself is a container."""
    return os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")


def process_environment(
    python: str, settings: Mapping[str, str], login: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """The login's variables, then `settings`, with `python`'s bin first on PATH and rankdeck's path entry last."""
    environment = {name: value for name, value in login.items() if not name.startswith(_MEDDLING)}
    environment.update(settings)
    environment["PATH"] = _joined(os.path.dirname(python), environment.get("PATH", os.defpath))
    # WSL2 puts nvidia-smi on PATH only for its own terminals, not over SSH.
    if os.path.isdir(_WSL_PROGRAMS):
        environment["PATH"] = _joined(environment["PATH"], _WSL_PROGRAMS)
    if in_container():
        environment = {**IN_CONTAINER, **environment}
    environment["PYTHONPATH"] = _joined(environment.get("PYTHONPATH"), str(places.rank_library()))
    return environment


def raise_file_limit() -> None:
    """Raise the limit on open files. A data loader's workers pass each tensor as one, and would run out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))


def _joined(*entries: str | None) -> str:
    return os.pathsep.join(filter(None, entries))
