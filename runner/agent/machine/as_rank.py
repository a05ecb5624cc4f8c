"""Runs one program where a node's ranks would run: in its container if it has one, and else on the host."""

import contextlib
import os
import subprocess
import uuid
from collections.abc import Iterator

from ..base import places
from ..base.wire import Refusal
from ..model.spec import NodeSpec
from . import commands, containers
from .commands import Output

_STARTED = b"\nrankdeck-container-started\n"
"""What `rank/start/container_init.py` prints first. All before it is the engine's own."""
_LEAVING_SECONDS = 30.0


def run(
    node: NodeSpec,
    argv: list[str],
    folder: str,
    settings: dict[str, str],
    secrets: dict[str, str],
    timeout: float | None = None,
) -> Iterator[Output | None]:
    """Run `argv` and yield its output. A container that does not start raises `Refusal`; one that does is removed."""
    if not node.container:
        yield from commands.run(argv, folder, settings | secrets, node.python, timeout)
        return
    if obstacle := containers.obstacle(node.container):
        raise Refusal(obstacle.message, obstacle.fix)
    engine, label, library = containers.engine(), uuid.uuid4().hex, str(places.rank_library())
    shared = [library, node.workdir] if os.path.isdir(node.workdir) else [library]
    init = [node.python, "-S", f"{library}/rankdeck/runner/rank/start/container_init.py", library, folder, *argv]
    command, environment = containers.run_command(engine, node, label, shared, settings, secrets, init)
    with commands.start(command, "/", environment, subprocess.PIPE) as client:
        try:
            yield from _once_started(node, commands.relay(client, timeout))
        finally:
            timed_out = client.poll() is None
            # This closes its input. A client that is killed while it creates the container may leave it behind.
            with contextlib.suppress(subprocess.TimeoutExpired):
                client.communicate(timeout=_LEAVING_SECONDS)
            client.kill()
            containers.remove(engine, label)
    yield Output(status=client.returncode, timed_out=timed_out)


def run_in_project(
    node: NodeSpec, argv: list[str], settings: dict[str, str], timeout: float
) -> Iterator[Output | None]:
    """As `run`, in the node's project folder, or in / before the first sync has made it."""
    yield from run(node, argv, node.workdir if os.path.isdir(node.workdir) else "/", settings, {}, timeout)


def _once_started(node: NodeSpec, outputs: Iterator[Output | None]) -> Iterator[Output | None]:
    said = b""
    for output in outputs:
        said, started, rest = (said[-4000:] + (output.data if output else b"")).partition(_STARTED)
        yield Output(rest) if rest else None
        if started:
            yield from outputs
            return
    reason = said.decode(errors="replace").strip()[-1000:] or "The engine gave no reason."
    fix = f"The image needs Python 3.10+ as `{node.python}`; the node's `python` key names another."
    if node.gpus:
        fix += " For GPUs, the node needs the NVIDIA Container Toolkit."
    raise Refusal(f"A container of {node.container} did not start. {reason}", fix)
