"""A small project of two local nodes, for trying rankdeck with no config."""

import shutil
from pathlib import Path

import platformdirs
import tomli_w

from ..agent.machine.pythons import training_python
from ..config import FILE_NAME, Config, load_config
from ..config.model import TRAINER_MODULE
from ..errors import RankdeckError

NAME = "rankdeck-demo"


def find_torch() -> str | None:
    """A Python on this machine that has torch."""
    python = training_python(None, str(Path.cwd()), NAME)
    return python.path if python.torch else None


def demo_project(python: str | None, steps: int) -> Config:
    """Writes the project into the user's cache. Without `python`, `setup` can build one from it."""
    folder = platformdirs.user_cache_path("rankdeck") / "demo"
    command = f"-m {TRAINER_MODULE} --model simple_cnn --dataset synthetic_image --max-steps {steps}"
    document = {
        "name": NAME,
        # Both nodes share this machine's cores.
        "defaults": {"local": True, "env": {"OMP_NUM_THREADS": "1"}, **({"python": python} if python else {})},
        "nodes": {"first": {}, "second": {}},
        "jobs": {"demo": {"command": command}},
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILE_NAME).write_text(tomli_w.dumps(document))
        (folder / "requirements.txt").write_text("torch\nnumpy\n")
    except OSError as error:
        fix = "Point XDG_CACHE_HOME at a writable folder."
        raise RankdeckError(f"The demo cannot be written to {folder}: {error.strerror}.", fix) from None
    return load_config(folder)


def forget_training(config: Config) -> None:
    """Remove the last demo's checkpoints, or the trainer would find nothing left to do."""
    shutil.rmtree(config.root / "output", ignore_errors=True)
