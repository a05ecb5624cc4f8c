"""Tells one boot of one machine from another."""

import contextlib
import os
from pathlib import Path


def boot_identity() -> str:
    """Changes with a reboot. The start of process 1 counts too: WSL2 restarts a distribution, not its kernel."""
    parts = []
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(Path("/proc/1/stat").read_text(errors="replace").rpartition(")")[2].split()[19])
    return "-".join(parts)


def machine_identity() -> str:
    """Equal for two agents exactly where they share a loopback interface."""
    try:
        network = os.stat("/proc/self/ns/net").st_ino
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}-{network}"
    except OSError:
        return os.uname().nodename
