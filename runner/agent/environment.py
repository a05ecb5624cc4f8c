"""The environment that training processes start in."""

import os
from collections.abc import Mapping

from . import places

# Inherited from a login shell, these would change what torchrun does behind the spec's back.
_MEDDLING = ("PET_", "PYTHON_EXEC", "TORCH_ELASTIC_WORKER_IDENTICAL", "TORCHELASTIC_")


def process_environment(python: str, settings: Mapping[str, str]) -> dict[str, str]:
    """The login's variables, then `settings`, with `python`'s bin first on PATH and rankdeck's path entry last."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_MEDDLING)}
    environment.update(settings)
    environment["PATH"] = _joined(os.path.dirname(python), environment.get("PATH", os.defpath))
    environment["PYTHONPATH"] = with_rank_library(environment.get("PYTHONPATH"))
    return environment


def with_rank_library(python_path: str | None) -> str:
    return _joined(python_path, str(places.rank_library()))


def _joined(*entries: str | None) -> str:
    return os.pathsep.join(filter(None, entries))
