"""What an operator asks of the keepers on this node."""

import fcntl
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import Any

from . import codec, places, ports, watch
from .boot import boot_identity
from .environment import module_command
from .record import Record, folder_name
from .spec import RunSpec
from .store import RunFolder, control_address, runs_folder
from .wire import Refusal

ANSWER_TIMEOUT = 15.0
_LAST_WORDS = 1.0


def already_running(job: str, run: str) -> Refusal:
    return Refusal(
        f"{job} is already running ({run}).",
        f"Watch it with `rankdeck attach {job}`, or use `rankdeck restart {job}` or `rankdeck stop {job}`.",
    )


def prepare(spec: RunSpec, node: str, key: str, secrets: dict[str, str]) -> Iterator[int | None]:
    """Start a keeper and yield its port. Unless it has had the Go by then, it ends when this stream does."""
    folder = RunFolder.named(spec.project, folder_name(spec.id, spec.generation, node))
    lock = _claim(folder, spec, node)
    try:
        # Made here, so that the operator need not wait for the keeper to start.
        with ports.listen(0) as peers, socket.socket(socket.AF_UNIX) as commands:
            # Through the lock, which has the same number in the keeper: asyncio looks the name up there.
            commands.bind(control_address(lock))
            commands.listen()
            folder.pipes.mkdir(mode=0o700)
            folder.log.touch(mode=0o600)
            folder.crash_log.touch(mode=0o600)
            port, descriptors = peers.getsockname()[1], [lock, peers.fileno(), commands.fileno()]
            with folder.crash_log.open("wb") as errors:
                keeper = subprocess.Popen(
                    module_command("keeper.main", str(folder.path), *map(str, descriptors)),
                    stdin=subprocess.PIPE,
                    stdout=errors,
                    stderr=errors,
                    pass_fds=descriptors,
                    cwd="/",
                    start_new_session=True,
                )
    except OSError:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    finally:
        os.close(lock)
    threading.Thread(target=keeper.wait, daemon=True).start()
    assert keeper.stdin
    with keeper.stdin:
        keeper.stdin.write(codec.dumps((spec, key, secrets)) + b"\n")
        keeper.stdin.flush()
        watch.wake()
        yield port
        while True:
            time.sleep(0.05)
            yield None


def _claim(folder: RunFolder, spec: RunSpec, node: str) -> int:
    runs = runs_folder(spec.project)
    try:
        places.make_private(runs)
        with open(runs.parent / "lock", "a", opener=lambda path, flags: os.open(path, flags, 0o600)) as project:
            fcntl.flock(project, fcntl.LOCK_EX)
            for other in (RunFolder(path) for path in runs.iterdir()):
                record = other.read() if other.is_alive() else None
                if record and record.job == spec.job and record.run != spec.id and record.phase != "ended":
                    raise already_running(spec.job, record.run)
            return folder.create(_first_record(spec, node))
    except FileExistsError:
        raise Refusal(f"{spec.job} is being restarted already.", "Wait until it trains.") from None
    except OSError as error:
        shutil.rmtree(folder.path, ignore_errors=True)
        fix = "Free some space there, or point XDG_STATE_HOME at a writable folder in the node's login."
        raise Refusal(f"The run's records cannot be written in {runs}: {error.strerror}.", fix) from None


def _first_record(spec: RunSpec, name: str) -> Record:
    node = spec.node(name)
    return Record(
        *(spec.id, spec.generation, name, spec.job, spec.created, spec.names, spec.command, spec.args),
        chosen=spec.chosen,
        min_nodes=spec.min_nodes,
        workdir=node.workdir,
        python=node.python,
        gpus=(node.gpus or ())[: node.nproc],
        container=node.container,
        stop_grace=spec.stop_grace,
        node_timeout=spec.node_timeout,
        boot=boot_identity(),
        updated=spec.created,
    )


def _ask(folder: RunFolder, **request: object) -> Any:
    try:
        with folder.connect(ANSWER_TIMEOUT, **request) as connection, connection.makefile("rb") as answers:
            return codec.parse(answers.readline())
    except (OSError, codec.Malformed):
        raise Refusal("The run's keeper does not answer.") from None


def introduce(spec: RunSpec, node: str, now: float) -> None:
    """Give a keeper the spec with everyone's address, and the operator's time."""
    _ask(RunFolder.named(spec.project, folder_name(spec.id, spec.generation, node)), do="introduce", spec=spec, now=now)


def stage(project: str, name: str, token: str) -> None:
    """Name the staged files that the keeper moves in once the attempt before has ended."""
    _ask(RunFolder.named(project, name), do="stage", token=token)


def go(project: str, name: str, first_attempt: int) -> None:
    _ask(RunFolder.named(project, name), do="go", first_attempt=first_attempt)


def stacks(project: str, name: str) -> list[tuple[int, str]]:
    answer: list[tuple[int, str]] = _ask(RunFolder.named(project, name), do="stacks")
    return answer


def stop(project: str, name: str, grace: float | None, wait: float, superseded: bool = False) -> None:
    """Stop the run, and wait up to `wait` seconds until nothing is left of it here."""
    folder = RunFolder.named(project, name)
    try:
        _ask(folder, do="stop", grace=grace, superseded=superseded)
    except Refusal:
        if not _ends(folder, 2):
            from .keeper import remains

            remains.kill_unresponsive(folder)
    if wait and not _ends(folder, wait):
        raise Refusal("Some of the run's processes have outlasted SIGKILL; a GPU driver may be holding them.")
    watch.wake()


def _ends(folder: RunFolder, timeout: float) -> bool:
    """Wait until the keeper is gone, or has no ranks left and stays only to tell its peers."""
    deadline, ended = time.monotonic() + timeout, False
    while folder.is_alive() and time.monotonic() < deadline:
        if not ended and (record := folder.read()) and record.phase == "ended":
            deadline, ended = time.monotonic() + _LAST_WORDS, True
        time.sleep(0.01)
    return ended or not folder.is_alive()
