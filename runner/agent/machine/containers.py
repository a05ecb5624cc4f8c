"""Runs a node's launcher in Docker or Podman, as near to running on the host as a container gets."""

import getpass
import os
import resource
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ..base.environment import IN_CONTAINER
from ..model.spec import NodeSpec
from .system_files import output

LABEL = "rankdeck.keeper"
ENGINES = ("docker", "podman")
_MOST_OPEN_FILES = 1 << 20
INSTALL_PODMAN = "sudo apt install podman    # or remove `container` from cluster.toml"


@dataclass(frozen=True)
class Obstacle:
    kind: Literal["no engine", "no daemon", "desktop", "no image"]
    message: str
    fix: str


class Unusable(Exception):
    """No container engine can be used on this node."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.message)
        self.obstacle = obstacle


def _docker_description() -> str | None:
    """The Docker daemon's system and security options; None where no daemon answers this user."""
    answer = output("docker", "info", "--format", "{{.OperatingSystem}} {{.SecurityOptions}}", timeout=20)
    # Docker 24 to 28.0 succeed without a daemon, and print the empty fields.
    return None if answer == "[]" else answer


def engine() -> str:
    """The program that runs containers here: Docker if its daemon answers, else Podman. Raises `Unusable`."""
    description = _docker_description()
    if description and "Docker Desktop" not in description:
        return "docker"
    if shutil.which("podman"):
        return "podman"
    if description:
        message = (
            "Docker Desktop's host network is its own virtual machine's, not this node's, so peers cannot reach "
            "the ranks. Install Docker Engine or Podman inside this distribution."
        )
        raise Unusable(Obstacle("desktop", message, INSTALL_PODMAN))
    if shutil.which("docker"):
        message = "Docker's daemon does not answer: this user is not in the docker group, or the daemon is not running."
        fix = 'sudo usermod -aG docker "$USER" && sudo systemctl start docker    # then connect again'
        raise Unusable(Obstacle("no daemon", message, fix))
    raise Unusable(Obstacle("no engine", "Neither docker nor podman is on the PATH of an SSH login.", INSTALL_PODMAN))


def obstacle(image: str) -> Obstacle | None:
    """What keeps a container of `image` from starting at once."""
    try:
        program = engine()
    except Unusable as problem:
        return problem.obstacle
    if output(program, "image", "inspect", "--format={{.Id}}", image, timeout=60) is None:
        fix = f"rankdeck exec -- {program} pull {shlex.quote(image)}"
        return Obstacle("no image", f"{program} does not have the image {image}.", fix)
    return None


def run_command(
    program: str,
    node: NodeSpec,
    label: str,
    shared: Sequence[str],
    settings: Mapping[str, str],
    secrets: Mapping[str, str],
    argv: Sequence[str],
) -> tuple[list[str], dict[str, str]]:
    """The engine's command line and environment. The `shared` folders keep their paths inside."""
    assert node.container
    for folder in shared:
        if not os.path.exists(folder):
            os.makedirs(folder, exist_ok=True)
    # With the host's IPC comes its /dev/shm, which is not capped at 64 MB.
    command = [program, "run", "--rm", "-i", f"--label={LABEL}={label}", "--network=host", "--ipc=host"]
    command.append("--security-opt=label=disable")
    if program == "docker":
        # Podman's own limit is high, and this option would discard the limits in its containers.conf.
        command.append(f"--ulimit=nofile={_open_file_limit()}")
    if node.gpus:
        settings = {**IN_CONTAINER, **settings}
        command.append("--gpus=all" if program == "docker" else "--device=nvidia.com/gpu=all")
    if program == "docker" and "rootless" not in (_docker_description() or ""):
        # Else outputs would belong to root, and the keeper could not signal the ranks.
        command.append(f"--user={os.getuid()}:{os.getgid()}")
        settings = {"HOME": f"{node.workdir}/.rankdeck/home", "USER": getpass.getuser(), **settings}
    command += [f'--mount=type=bind,"source={path}","target={path}"' for path in (f.replace('"', '""') for f in shared)]
    command += [f"--env={name}={value}" for name, value in settings.items()]
    command += [f"--env={name}" for name in secrets]
    command += [f"--entrypoint={argv[0]}", node.container, *argv[1:]]
    return command, {**os.environ, **secrets}


def _open_file_limit() -> int:
    """The limit that ranks get on the host. Docker 29 would give them 1024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)


def remove(program: str, label: str) -> None:
    """Remove the containers that carry `label`, running or not."""
    listed = output(program, "ps", "--all", "--quiet", f"--filter=label={LABEL}={label}", timeout=20)
    if found := (listed or "").split():
        output(program, "kill", *found, timeout=20)
        output(program, "rm", "--force", *found, timeout=60)
