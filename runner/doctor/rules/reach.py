"""Nodes that the doctor could not get at."""

from ...findings import Finding
from ...nodes.snapshot import Down

_CAUSES = {
    "login": ("ssh-auth", "SSH refused the login"),
    "host key": ("ssh-auth", "its SSH host key is not trusted"),
    "name taken": ("node-unreachable", "another project has this one's name there"),
    "Windows": ("native-windows-torch", "its address leads to Windows itself, not to WSL2"),
}


def unreachable(node: str, down: Down | None, failure: object) -> Finding:
    """The finding for a node that is `down`, or that answered at first and then raised `failure`."""
    down = down or Down("lost", str(failure), "")
    cause, summary = _CAUSES.get(down.reason, ("node-unreachable", f"it cannot be reached ({down.reason})"))
    fix = down.fix or "Check that it is on, and that `ssh` reaches it."
    return Finding(cause, "error", node, f"{summary}, so nothing on it was checked", down.message, fix)
