"""The launcher, started ahead of time: it imports torchrun, says that it is ready, and waits for the Go.

Orders come from the keeper on standard input, a line of JSON each. It ends when that input does.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Sequence

from ...agent.model.orders import Order
from .. import preload
from ..events import pipe_path, tell
from ..probes import torch_facts

_LIBRARY = __file__.removesuffix("/rankdeck/runner/rank/start/launcher.py")
_STORE_PATIENCE = 5.0
# What is started in place of a rank. It sends its command and environment to attempt.py, and then sleeps without
# them, so that `ps` shows each rank once. Importing `socket` and `json` would take longer than all the rest.
_STAND_IN = """
import _socket, marshal, os, sys
caller = _socket.socket(_socket.AF_UNIX)
caller.connect(chr(0) + sys.argv[1])
caller.sendall(marshal.dumps([sys.argv[2:], dict(os.environ)]))
caller.close()
kept = {name: os.environ[name] for name in ("RANKDECK_KEEPER", "LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
os.execve(sys.executable, [sys.executable, "-I", "-S", "-c", "import _signal; _signal.pause()"], kept)
"""


def launch(launcher: str, attempt_address: str) -> None:
    """Prepare, wait for the order to start, and start a stand-in for each rank, which calls `attempt_address`."""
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
    command = list(order.command)
    if launcher == "node" or not order.in_python:
        command.insert(0, "--node" if launcher == "node" else "--program")
    rank = [sys.executable, "-I", "-S", "-c", _STAND_IN, attempt_address, *command]
    _complete_paths()
    if problem := preload.pass_on():
        tell(events, "ports-open", message=problem)
    env = {name: os.environ[name] for name in order.env if name in os.environ}
    settings = {"env": env, "workdir": order.workdir, "first_rank": order.ranks[0]}
    if launcher == "mpirun":
        from . import mpi

        sys.exit(mpi.launch(order, settings, rank, lambda: orders.get().shell_line))
    os.environ["RANKDECK_SETTINGS"] = json.dumps(settings)
    if launcher == "torchrun":
        _torchrun(order, rank)
    else:
        _start_ranks(rank, order.ranks[:1] if launcher == "node" else order.ranks)


def _read_orders(keeper: int, orders: queue.SimpleQueue[Order]) -> None:
    with contextlib.suppress(ConnectionError), open(keeper, "rb") as lines:
        for line in lines:
            orders.put(Order(**json.loads(line)))
    os._exit(1)


def _complete_paths() -> None:
    """Done here, as only inside a container is it known what the image sets and where its Python lies."""
    programs = os.path.dirname(sys.executable)
    python_path = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", _LIBRARY)]
    os.environ["PYTHONPATH"] = os.pathsep.join([*python_path, _LIBRARY])
    if not os.environ.setdefault("PATH", os.defpath).startswith(programs + os.pathsep):
        os.environ["PATH"] = programs + os.pathsep + os.environ["PATH"]


def avoid_missing_compiler() -> None:
    """Turn off torch's Triton kernels for ordinary operations where they cannot be built. Call before importing torch.

    Since 2.13, torch builds some on first use, which takes a C compiler and Python's headers.
    """
    compiler = any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]))
    headers = os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h"))
    if not (compiler and headers):
        os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")


def import_torchrun() -> None:
    # Collecting garbage all through the import finds none, and takes a good part of its time.
    gc.disable()
    import torch.distributed.run  # noqa: F401

    gc.freeze()
    gc.enable()


def _network_problem(address: str, peers: Sequence[tuple[str, str, int]]) -> str:
    from ..probes.network_probe import probe

    server, probes = probe(address, [(peer, port, "") for _, peer, port in peers])
    if not server:
        return f"the container does not have the node's address {address}; its network is not the host's"
    server.close()
    for (name, peer, _), found in zip(peers, probes, strict=True):
        if found["outcome"] != "open":
            return f"the container cannot reach {name} at {peer} ({found['detail']}); its network is not the host's"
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


def _start_ranks(stand_in: list[str], ranks: Sequence[int]) -> None:
    # The list keeps the handles alive; stand-ins never end by themselves.
    started = [
        subprocess.Popen(stand_in, env={**os.environ, "RANK": str(rank), "LOCAL_RANK": str(local_rank)})
        for local_rank, rank in enumerate(ranks)
    ]
    os.wait()
    sys.exit(f"one of the {len(started)} ranks lost its stand-in")
