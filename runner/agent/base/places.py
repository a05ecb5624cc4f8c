"""Where things lie on a node."""

import os
from pathlib import Path


def expand(path: str) -> Path:
    """A path from cluster.toml. A relative one starts in the home folder, as it does for ssh."""
    return Path.home() / os.path.expanduser(path)


def state_root() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "rankdeck"


def state_folder(project: str) -> Path:
    return state_root() / project


def machine_folder() -> Path:
    """What all projects on this machine have in common. Other machines may share the home folder."""
    return state_root() / ".machines" / os.uname().nodename.replace("/", "_")


def environment_folder(project: str) -> Path:
    """The environment that `setup` builds."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "rankdeck/envs" / project


def inputs_folder() -> Path:
    """The manifests of the `inputs` that were sent here, which projects may have in common."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "rankdeck/inputs"


def code_folder() -> Path:
    """The cached copy of rankdeck that this process runs."""
    return Path(__file__).parents[5]


def rank_library() -> Path:
    """The path entry that ranks get: a `rankdeck` package that holds only `rank` and `train`."""
    return code_folder() / "ranks"


def make_private(folder: Path) -> None:
    """Create `folder` and any missing parents, for this user alone."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))
