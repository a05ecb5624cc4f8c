"""Where things lie on a node, and which machine and boot that node is."""

import contextlib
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
    """The folder for what all projects on this machine share. It has the host's name, as homes may be shared."""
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


def boot_identity() -> str:
    """A text that changes with every reboot.

    It includes the start time of process 1, because WSL2 restarts a distribution without restarting its kernel.
    """
    parts = []
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(Path("/proc/1/stat").read_text(errors="replace").rpartition(")")[2].split()[19])
    return "-".join(parts)


def machine_identity() -> str:
    """A text that two agents have in common only if they share a loopback interface."""
    try:
        network = os.stat("/proc/self/ns/net").st_ino
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}-{network}"
    except OSError:
        return os.uname().nodename
