"""The launcher, started ahead of time: it imports torchrun, says that it is ready, and waits for the Go.

Orders come from the keeper on standard input, a line of JSON each. It ends when that input does.
"""

from __future__ import annotations

import gc
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from typing import Any

from . import preload
from .compiler import avoid_missing_compiler
from .events import pipe_path, tell

SHIM = f"{__package__}.shim"


def main() -> None:
    preload.load()
    launcher, events = sys.argv[1], pipe_path("launcher.events")
    orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    keeper = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_read_orders, args=(keeper, orders), daemon=True).start()
    library = sys.path[0]
    avoid_missing_compiler()
    tell(events, "ready", torch=_import_torchrun() if launcher == "torchrun" else None)
    while (order := orders.get())["do"] == "check":
        problem = _network_problem(order["address"], order["peers"])
        tell(events, "error" if problem else "reachable", message=problem)
    placement = order["placement"]
    for stale in ("RANK", "LOCAL_RANK"):
        os.environ.pop(stale, None)
    os.environ.update(placement["env"])
    _complete_paths(library)
    preload.pass_on()
    env = {name: os.environ[name] for name in placement["env"] if name in os.environ}
    os.chdir(order["workdir"])
    settings = {"env": env, "workdir": order["workdir"], "first_rank": placement["ranks"][0]}
    command = placement["command"] if order["in_python"] else ["--program", *placement["command"]]
    shim = [sys.executable, "-u", "-m", SHIM, *command]
    if launcher == "mpirun":
        from . import mpi

        sys.exit(mpi.launch(order, settings, shim, lambda: orders.get()["command"]))
    os.environ["RANKDECK_SETTINGS"] = json.dumps(settings)
    if launcher == "torchrun":
        _torchrun(placement["argv"], command, order["scratch"])
    else:
        _start_ranks(shim, placement["ranks"])


def _read_orders(keeper: int, orders: queue.SimpleQueue[dict[str, Any]]) -> None:
    with open(keeper, "rb") as lines:
        for line in lines:
            orders.put(json.loads(line))
    os._exit(1)


def _complete_paths(library: str) -> None:
    """Done here, as only inside a container is it known what the image sets and where its Python lies."""
    programs = os.path.dirname(sys.executable)
    python_path = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", library)]
    os.environ["PYTHONPATH"] = os.pathsep.join([*python_path, library])
    if not os.environ.setdefault("PATH", os.defpath).startswith(programs + os.pathsep):
        os.environ["PATH"] = programs + os.pathsep + os.environ["PATH"]


def _import_torchrun() -> dict[str, str]:
    # Collecting garbage all through the import finds none, and takes a good part of its time.
    gc.disable()
    import torch.distributed.run  # noqa: F401

    from .torch_facts import collect

    gc.freeze()
    gc.enable()
    return collect()


def _network_problem(address: str, peers: list[tuple[str, str, int]]) -> str:
    step = f"does not have the node's address {address}"
    try:
        socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET).close()
        for name, peer, port in peers:
            step = f"cannot reach {name} at {peer}"
            socket.create_connection((peer, port), timeout=5).close()
    except OSError as error:
        return f"the container {step} ({error}); its network is not the host's"
    return ""


def _torchrun(argv: list[str], command: list[str], scratch: str) -> None:
    from torch.distributed import run

    flags = argv[argv.index("torch.distributed.run") + 1 : argv.index("--")]
    options = run.parse_args([*flags, f"--log-dir={scratch}", "--module", SHIM])
    # Past the parser, which would take `--log` for one of its own flags. torchrun turns `$$` into `$`.
    options.training_script_args = [word.replace("$", "$$") for word in command]
    run.run(options)


def _start_ranks(shim: list[str], ranks: list[int]) -> None:
    # The list keeps the handles alive; the supervisors never end by themselves.
    started = [
        subprocess.Popen(shim, env={**os.environ, "RANK": str(rank), "LOCAL_RANK": str(local_rank)})
        for local_rank, rank in enumerate(ranks)
    ]
    os.wait()
    sys.exit(f"one of the {len(started)} ranks lost its supervisor")
