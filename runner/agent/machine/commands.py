"""Runs one program on the node for as long as the operator listens."""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from ..base import places
from ..base.environment import process_environment
from ..base.wire import Refusal


@dataclass(frozen=True)
class Output:
    """Some of the program's stdout and stderr. The last item has `status`, negative for a signal."""

    data: bytes = b""
    status: int | None = None
    timed_out: bool = False


def run(
    argv: list[str],
    workdir: str = "~",
    env: dict[str, str] | None = None,
    python: str | None = None,
    timeout: float | None = None,
) -> Iterator[Output | None]:
    """Run a program and yield its output. With `python`, it gets a rank's environment.

    When the stream is cancelled, the program and its children are killed.
    """
    folder = places.expand(workdir)
    if not folder.is_dir():
        raise Refusal(f"The folder {folder} does not exist.", "`rankdeck sync` creates it.")
    environment = process_environment(python, env or {}) if python else {**os.environ, **(env or {})}
    with start(argv, str(folder), environment) as process:
        try:
            yield from relay(process, timeout)
        finally:
            timed_out = process.poll() is None
            if timed_out:
                _kill_tree(psutil.Process(process.pid))
                # Orphans are no longer in the tree. Not yet reaped, the program still owns its group's id.
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
    yield Output(status=process.returncode, timed_out=timed_out)


def start(
    argv: list[str], folder: str, environment: dict[str, str], stdin: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        argv,
        cwd=folder,
        env=environment,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def relay(process: subprocess.Popen[bytes], timeout: float | None) -> Iterator[Output | None]:
    """What `process` prints, until it has ended or the time is up."""
    assert process.stdout
    deadline = time.monotonic() + (timeout or float("inf"))
    while time.monotonic() < deadline:
        ended = process.poll() is not None
        readable = select.select([process.stdout], [], [], 0 if ended else 0.2)[0]
        data = os.read(process.stdout.fileno(), 1 << 16) if readable else b""
        if ended and not data:
            return
        if readable and not data:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        yield Output(data) if data else None


def _kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
