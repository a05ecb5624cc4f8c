"""Open MPI without SSH between the nodes: mpirun's remote shell is this module, which asks the keepers.

Run as a program, it is that remote shell: `HOST COMMAND...`.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from ...agent.model.orders import Order
from ..events import pipe_path, tell


def launch(order: Order, settings: dict[str, Any], shim: list[str], daemon: Callable[[], str]) -> int:
    """Run mpirun on the first node, and on the others the daemon that it asks for."""
    interface, scratch = order.interface, order.scratch
    # mpirun hands its own MCA settings to every rank, so each node's are set again by the shim.
    own = {"OMPI_MCA_btl_tcp_if_include": interface, "OMPI_MCA_btl_vader_backing_directory": scratch}
    # Open MPI would listen from port 1024 up, outside the firewall rule that the doctor prints.
    with open("/proc/sys/net/ipv4/ip_local_port_range") as ephemeral:
        lowest, highest = map(int, ephemeral.read().split())
    own["OMPI_MCA_btl_tcp_port_min_v4"], own["OMPI_MCA_btl_tcp_port_range_v4"] = (str(lowest), str(highest - lowest))
    own["TMPDIR"] = os.environ.get("TMPDIR", "/tmp")
    os.environ["RANKDECK_SETTINGS"] = json.dumps({**settings, "env": {**own, **settings["env"]}})
    # Python and folder differ from node to node, so ranks take their command from their daemon's environment.
    os.environ.update(RANKDECK_START=shlex.join(shim), TMPDIR=scratch)
    if order.node_rank:
        command = daemon()
        # It carries the first node's interface, and a remote shell that is not here and is never used.
        for name, value in (("(?:oob_tcp|prte)_if_include", interface), ("plm_[rs]sh_agent", "/bin/false")):
            command = re.sub(rf'({name}"? +)\S+', rf"\g<1>{shlex.quote(value)}", command)
        return subprocess.call(["sh", "-c", command])
    remote_shell = os.path.join(scratch, "remote-shell")
    with open(remote_shell, "w", opener=lambda path, flags: os.open(path, flags, 0o700)) as script:
        script.write(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {__name__} "$@"\n')
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1", SHELL="/bin/sh")
    flags = list(order.argv[: order.argv.index("--bind-to") + 2])
    try:
        flags += _daemon_flags(remote_shell, interface)
        return subprocess.call([*flags, "--wdir", "/", "/bin/sh", "-c", 'eval exec "$RANKDECK_START"'])
    except FileNotFoundError:
        sys.exit("mpirun is not on this node's PATH. Install Open MPI: sudo apt install openmpi-bin")


def _daemon_flags(remote_shell: str, interface: str) -> list[str]:
    """Have mpirun start every daemon itself, through `remote_shell`, and keep them in the foreground.

    Open MPI 5 replaced its runtime, and with it the name of each setting.
    """
    version = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, errors="replace").stdout
    if re.search(r"\) [1-4]\.", version):
        option, shell = "--mca", "rsh"
        parameters = {"routed": "direct", "if_base_do_not_resolve": "1", "oob_tcp_if_include": interface}
    else:
        option, shell = "--prtemca", "ssh"
        parameters = {"prte_if_include": interface}
    parameters |= {
        "plm": shell,
        f"plm_{shell}_agent": remote_shell,
        f"plm_{shell}_no_tree_spawn": "1",
        f"plm_{shell}_assume_same_shell": "1",
    }
    return ["--leave-session-attached", *(word for pair in parameters.items() for word in (option, *pair))]


if __name__ == "__main__":
    tell(
        pipe_path("launcher.events"), "daemon", host=int(sys.argv[1].rpartition("-")[2]), message=" ".join(sys.argv[2:])
    )
    # mpirun takes the end of its remote shell for the end of the daemon.
    signal.pause()
