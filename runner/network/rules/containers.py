"""Containers that do not start, or that are not on their host's network."""

from collections.abc import Sequence

from ...agent.machine.containers import Obstacle
from ...agent.model.spec import NodeSpec
from ...findings import Finding, Severity
from ..links import PairLink
from .blame import evidence

NOT_STARTED = ("program-missing", "image-missing", "container-failed")
"""Findings that say nothing about the network."""
_OBSTACLES: dict[str, tuple[str, Severity, str]] = {
    "no engine": ("program-missing", "error", "docker or podman is missing"),
    "no daemon": ("program-missing", "error", "Docker is installed, but its daemon does not answer this user"),
    "desktop": ("docker-bridge-network", "error", "other nodes cannot reach a container of Docker Desktop"),
    "no image": ("image-missing", "warning", "the image is not there yet, so a launch would have to pull it"),
}


def obstructed(node: NodeSpec, obstacle: Obstacle) -> Finding:
    cause, severity, summary = _OBSTACLES[obstacle.kind]
    return Finding(cause, severity, node.name, summary, obstacle.message, obstacle.fix)


def failed(node: NodeSpec, message: str, fix: str) -> Finding:
    return Finding("container-failed", "error", node.name, f"a container of {node.container} fails", message, fix)


def apart(node: NodeSpec, failing: Sequence[PairLink]) -> Finding:
    """The finding for a container whose `failing` links work from and to its host."""
    return Finding(
        "docker-bridge-network",
        "error",
        node.name,
        f"The container of {node.container} on {node.name} is not on its host's network, so ranks cannot connect.",
        f"These work on the host, and fail inside:\n{evidence(failing)}",
        "Its engine gives it another network despite `--network host`, as rootless Docker and an engine in a virtual\n"
        f"machine do. Use Podman, or Docker Engine as a system service, on {node.name} itself.",
    )
