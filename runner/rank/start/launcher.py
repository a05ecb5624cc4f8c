"""The launcher, started ahead of time: it imports torchrun, says that it is ready, and waits for the Go.

Orders come from the keeper on standard input, a line of JSON each. It ends when that input does.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence

from ...agent.model.orders import Order
from .. import preload
from ..events import pipe_path, tell
from ..probes import torch_facts
from .compiler import avoid_missing_compiler

SHIM = f"{__package__}.shim"
_FOLDER = os.path.dirname(__file__)
_STORE_PATIENCE = 5.0


def main() -> None:
    preload.load()
    launch(sys.argv[1], lambda command: None)


def launch(launcher: str, fork_address: Callable[[list[str]], str | None]) -> None:
    """`fork_address` says where to ask for forked ranks of a command, unless they must start fresh."""
    events = pipe_path("launcher.events")
    orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
    keeper = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_read_orders, args=(keeper, orders), daemon=True).start()
    avoid_missing_compiler()
    if launcher == "torchrun":
        import_torchrun()
    tell(events, "ready", torch=torch_facts.collect() if launcher == "torchrun" else None)
    while (order := orders.get()).do == "check":
        problem = _network_problem(order.address, order.peers)
        tell(events, "error" if problem else "reachable", message=problem)
    for stale in ("RANK", "LOCAL_RANK"):
        os.environ.pop(stale, None)
    os.environ.update(order.env)
    os.chdir(order.workdir)
    command = list(order.command) if order.in_python else ["--program", *order.command]
    rank = [sys.executable, "-u", "-m", SHIM, *command]
    if address := fork_address(command):
        rank = [sys.executable, "-I", "-S", os.path.join(_FOLDER, "stand_in.py"), address, *command]
    _complete_paths(_FOLDER.removesuffix("/rankdeck/runner/rank/start"))
    preload.pass_on()
    env = {name: os.environ[name] for name in order.env if name in os.environ}
    settings = {"env": env, "workdir": order.workdir, "first_rank": order.ranks[0]}
    if launcher == "mpirun":
        from . import mpi

        sys.exit(mpi.launch(order, settings, rank, lambda: orders.get().shell_line))
    os.environ["RANKDECK_SETTINGS"] = json.dumps(settings)
    if launcher == "torchrun":
        _torchrun(order, rank)
    else:
        _start_ranks(rank, order.ranks)


def _read_orders(keeper: int, orders: queue.SimpleQueue[Order]) -> None:
    with contextlib.suppress(ConnectionError), open(keeper, "rb") as lines:
        for line in lines:
            orders.put(Order(**json.loads(line)))
    os._exit(1)


def _complete_paths(library: str) -> None:
    """Done here, as only inside a container is it known what the image sets and where its Python lies."""
    programs = os.path.dirname(sys.executable)
    python_path = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", library)]
    os.environ["PYTHONPATH"] = os.pathsep.join([*python_path, library])
    if not os.environ.setdefault("PATH", os.defpath).startswith(programs + os.pathsep):
        os.environ["PATH"] = programs + os.pathsep + os.environ["PATH"]


def import_torchrun() -> None:
    # Collecting garbage all through the import finds none, and takes a good part of its time.
    gc.disable()
    import torch.distributed.run  # noqa: F401

    gc.freeze()
    gc.enable()


def _network_problem(address: str, peers: Sequence[tuple[str, str, int]]) -> str:
    step = f"does not have the node's address {address}"
    try:
        socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET).close()
        for name, peer, port in peers:
            step = f"cannot reach {name} at {peer}"
            socket.create_connection((peer, port), timeout=5).close()
    except OSError as error:
        return f"the container {step} ({error}); its network is not the host's"
    return ""


def _await_store(address: str, port: int) -> None:
    """Wait until the first node listens. torch's own client would sleep for half a second after a refusal."""
    deadline = time.monotonic() + _STORE_PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((address, port), _STORE_PATIENCE):
            return
        time.sleep(0.01)


def _torchrun(order: Order, rank: list[str]) -> None:
    from torch.distributed import run

    if order.node_rank:
        _await_store(order.env["MASTER_ADDR"], int(order.env["MASTER_PORT"]))
    flags = order.argv[order.argv.index("torch.distributed.run") + 1 : order.argv.index("--")]
    options = run.parse_args([*flags, f"--log-dir={order.scratch}", "--no-python", rank[0]])
    # Past the parser, which would take `--log` for one of its own flags. torchrun turns `$$` into `$`.
    options.training_script_args = [word.replace("$", "$$") for word in rank[1:]]
    run.run(options)


def _start_ranks(shim: list[str], ranks: Sequence[int]) -> None:
    # The list keeps the handles alive; the supervisors never end by themselves.
    started = [
        subprocess.Popen(shim, env={**os.environ, "RANK": str(rank), "LOCAL_RANK": str(local_rank)})
        for local_rank, rank in enumerate(ranks)
    ]
    os.wait()
    sys.exit(f"one of the {len(started)} ranks lost its supervisor")
