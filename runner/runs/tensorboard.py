"""TensorBoard for a run: on the loopback of rank 0's node, reached through that node's SSH connection."""

import contextlib
import re
from collections.abc import AsyncGenerator, Sequence

from ..agent.machine import commands
from ..config.model import TRAINER_MODULE
from ..errors import RankdeckError
from ..nodes.cluster import Cluster
from .merged import Run

_LISTENING = re.compile(rb"http://127\.0\.0\.1:(\d{1,5})/")
_KEPT_OUTPUT = 4000


def events_folder(command: Sequence[str]) -> str:
    """Where the built-in trainer writes. For any other script, TensorBoard searches the project's folder."""
    if tuple(command[:2]) != ("-m", TRAINER_MODULE):
        return "."
    output = "output"
    for word, following in zip(command, [*command[1:], ""], strict=True):
        if word == "--output" or word.startswith("--output="):
            output = word.partition("=")[2] or following
    return f"{output}/tensorboard"


async def serve(cluster: Cluster, run: Run) -> AsyncGenerator[str, None]:
    """Yields the address on this machine once, and then serves until it is closed. Raises if TensorBoard ends."""
    members = run.attempts[-1].members if run.attempts else run.nodes
    seen = next((seen for seen in run.current if seen.record.node == members[0]), None)
    if not seen:
        raise RankdeckError(f"{members[0]}, which holds rank 0's files, is out of sight.")
    record, node = seen.record, seen.via
    python = record.python if not record.container else (await cluster.python(node)).path
    argv = [python, "-m", "tensorboard.main", f"--logdir={events_folder(record.command)}"]
    argv += ["--host=127.0.0.1", "--port=0", "--load_fast=false"]
    printed, serving = b"", False
    stream = cluster.agent(node).stream(commands.run, argv, record.workdir, None, python)
    async with contextlib.aclosing(stream):
        async for output in stream:
            printed = (printed + output.data)[-_KEPT_OUTPUT:]
            if not serving and (listening := _LISTENING.search(printed)):
                serving = True
                yield f"http://127.0.0.1:{await cluster.link(node).forward(int(listening[1]))}/"
    if b"No module named 'tensorboard'" in printed:
        raise RankdeckError(
            f"{node} has no TensorBoard.", f"Install it there with: {python} -m pip install tensorboard"
        )
    raise RankdeckError(f"TensorBoard ended on {node}:\n{printed[-600:].decode(errors='replace')}")
