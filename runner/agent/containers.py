"""Runs a node's launcher in Docker or Podman, as near to running on the host as a container gets."""

import contextlib
import functools
import getpass
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from .spec import NodeSpec

LABEL = "rankdeck.keeper"


class Unusable(Exception):
    """No container engine can be used on this node."""


@functools.cache
def docker_description() -> str | None:
    """The Docker daemon's system and security options; None where no daemon answers this user."""
    return _output(["docker", "info", "--format", "{{.OperatingSystem}} {{.SecurityOptions}}"], 20)


def engine() -> str:
    description = docker_description()
    if description and "Docker Desktop" not in description:
        return "docker"
    if shutil.which("podman"):
        return "podman"
    if description:
        raise Unusable(
            "Docker Desktop's host network is its own virtual machine's, not this node's, so peers cannot reach "
            "the ranks. Install Docker Engine or Podman inside this distribution."
        )
    raise Unusable("neither Podman nor a Docker daemon that this user may use is there")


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
    os.makedirs(node.workdir, exist_ok=True)
    # With the host's IPC comes its /dev/shm, which is not capped at 64 MB.
    command = [program, "run", "--rm", "-i", f"--label={LABEL}={label}", "--network=host", "--ipc=host"]
    command.append("--security-opt=label=disable")
    if node.gpus:
        command.append("--gpus=all" if program == "docker" else "--device=nvidia.com/gpu=all")
    if program == "docker" and "rootless" not in (docker_description() or ""):
        # Else outputs would belong to root, and the keeper could not signal the ranks.
        command.append(f"--user={os.getuid()}:{os.getgid()}")
        settings = {"HOME": f"{node.workdir}/.rankdeck/home", "USER": getpass.getuser(), **settings}
    command += [f'--mount=type=bind,"source={path}","target={path}"' for path in (f.replace('"', '""') for f in shared)]
    command += [f"--env={name}={value}" for name, value in settings.items()]
    command += [f"--env={name}" for name in secrets]
    command += [f"--entrypoint={argv[0]}", node.container, *argv[1:]]
    return command, {**os.environ, **secrets}


def remove(program: str, label: str) -> None:
    """Remove the containers that carry `label`, running or not."""
    if found := (_output([program, "ps", "--all", "--quiet", f"--filter=label={LABEL}={label}"], 20) or "").split():
        _output([program, "kill", *found], 20)
        _output([program, "rm", "--force", *found], 60)


def _output(command: Sequence[str], timeout: float) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=timeout)
        return printed.decode(errors="replace")
    return None
