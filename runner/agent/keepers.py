"""What an operator asks of the keepers on this node."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from . import codec, places, watch
from .boot import boot_identity
from .record import Record, folder_name
from .spec import RunSpec
from .store import RunFolder, runs_folder
from .wire import Refusal

ANSWER_TIMEOUT = 10.0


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
        keeper = subprocess.Popen(
            module_command("keeper.main", str(folder.path), str(lock)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lock],
            cwd="/",
            start_new_session=True,
        )
    finally:
        os.close(lock)
    assert keeper.stdin and keeper.stdout
    with keeper.stdin, keeper.stdout:
        keeper.stdin.write(codec.dumps((spec, node, key, secrets)) + b"\n")
        keeper.stdin.flush()
        answer = keeper.stdout.read().decode(errors="replace").strip()
        if not answer.isdecimal():
            shutil.rmtree(folder.path, ignore_errors=True)
            raise Refusal(f"The keeper did not start: {answer[-500:]}")
        watch.wake()
        yield int(answer)
        while True:
            time.sleep(0.1)
            yield None


def module_command(module: str, *arguments: str) -> list[str]:
    """A command line that calls `main` of one of the agent's modules, in this Python with this path."""
    # Without site-packages' start-up hooks; sys.path is given in full.
    program = f"import sys; sys.path[:] = {sys.path!r}; from {__package__}.{module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", program, *arguments]


def _claim(folder: RunFolder, spec: RunSpec, node: str) -> int:
    runs = runs_folder(spec.project)
    try:
        places.make_private(runs)
        with open(
            runs.parent / "lock", "a", opener=lambda path, flags: os.open(path, flags, 0o600)
        ) as project:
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
    _ask(
        RunFolder.named(spec.project, folder_name(spec.id, spec.generation, node)),
        do="introduce",
        spec=spec,
        now=now,
    )


def stage(project: str, name: str, token: str) -> None:
    """Name the staged files that the keeper moves in once the attempt before has ended."""
    _ask(RunFolder.named(project, name), do="stage", token=token)


def go(project: str, name: str, first_attempt: int) -> None:
    _ask(RunFolder.named(project, name), do="go", first_attempt=first_attempt)


def stacks(project: str, name: str) -> list[tuple[int, str]]:
    answer: list[tuple[int, str]] = _ask(RunFolder.named(project, name), do="stacks")
    return answer


def stop(project: str, name: str, grace: float | None, wait: float) -> None:
    """Stop the run, and wait up to `wait` seconds until nothing is left of it here."""
    from .keeper import remains

    folder = RunFolder.named(project, name)
    deadline = time.monotonic() + wait
    try:
        _ask(folder, do="stop", grace=grace)
    except Refusal:
        if not _ends(folder, time.monotonic() + 2):
            remains.overrule(folder)
    if wait and not _ends(folder, deadline):
        raise Refusal("Some of the run's processes have outlasted SIGKILL; a GPU driver may be holding them.")
    watch.wake()


def _ends(folder: RunFolder, deadline: float) -> bool:
    """Wait until the keeper is gone, or stays only to tell an absent peer."""
    while folder.is_alive():
        record = folder.read()
        if record and record.phase == "ended" and len(record.hears) < len(record.nodes) - 1:
            with contextlib.suppress(OSError):
                if time.time() - folder.path.stat().st_mtime > 0.5:
                    break
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
