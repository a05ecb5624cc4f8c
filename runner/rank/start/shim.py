"""Runs a user's script unchanged, as `__main__`, with its output and its first exception going to the keeper.

Its arguments are `SCRIPT ARGS`, `-m MODULE ARGS`, or `--program` or `--node` and a command for program.py.
"""

from __future__ import annotations

import builtins
import faulthandler
import importlib.machinery
import os
import runpy
import signal
import sys
import types

from .. import hooks
from ..events import open_pipe, pipe_path, tell
from ..hooks import joining, pulse, steps
from . import own_code

# A real-time signal, as scripts and schedulers have their own uses for SIGUSR1 and SIGUSR2.
_STACK_SIGNAL = signal.SIGRTMIN + 7


def main() -> None:
    make_main()
    run_rank()


def run_plainly() -> None:
    """Run the command in `sys.argv` as Python would, in a process that is no rank."""
    make_main()
    _run(sys.argv[1:])


def run_rank(printed: bytes = b"") -> None:
    """Run the command in `sys.argv` as a rank. `printed` is the output of imports that were done ahead of time."""
    local_rank = os.environ["LOCAL_RANK"]
    events = os.environ["RANKDECK_EVENTS"] = pipe_path(f"{local_rank}.events")
    output = open_pipe(pipe_path(f"{local_rank}.out"))
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.write(1, printed)
    if sys.argv[1] in ("--program", "--node"):
        from .program import become

        become(sys.argv[2:], for_node=sys.argv[1] == "--node")
    watch_rank(pipe_path(local_rank))
    rank = os.getpid()
    try:
        hooks.install()
        _run(sys.argv[1:])
    except SystemExit as leaving:
        # Said now, as shutting down takes long enough for a peer's complaint to come first.
        if leaving.code not in (None, 0) and os.getpid() == rank:
            numeric = isinstance(leaving.code, int)
            tell(events, "leaving", code=leaving.code if numeric else 1, message="" if numeric else str(leaving.code))
        raise
    except BaseException as error:
        _report(error, events if os.getpid() == rank else None)
        sys.exit(1)


def watch_rank(pipes: str) -> None:
    """Greet the keeper, and go on telling it how the rank gets on. The names of the rank's pipes begin with `pipes`."""
    events = os.environ["RANKDECK_EVENTS"] = f"{pipes}.events"
    if os.environ.get("PYTHONBREAKPOINT", "") in ("", "pdb.set_trace"):
        os.environ["PYTHONBREAKPOINT"] = "rankdeck.runner.rank.hooks.debugger.set_trace"
    faulthandler.enable()
    faulthandler.register(_STACK_SIGNAL, open_pipe(f"{pipes}.stack"))
    tell(events, "hello", pid=os.getpid(), signal=_STACK_SIGNAL)
    pulse.start(events)
    steps.clock.start(events)
    joining.install(events)


def report_uncaught() -> None:
    """Tell the keeper of the exception that ends a script which this module does not run."""
    show, rank = sys.excepthook, os.getpid()

    def tell_and_show(kind: type[BaseException], error: BaseException, frames: types.TracebackType | None) -> None:
        if os.getpid() == rank:
            _tell_of(error, os.environ["RANKDECK_EVENTS"])
        show(kind, error, frames)

    sys.excepthook = tell_and_show


def make_main() -> None:
    """Put an empty `__main__` in place, for the script. It stays to the end, for pickle and atexit."""
    script = types.ModuleType("__main__")
    script.__dict__["__builtins__"] = builtins
    sys.modules[f"{__package__}.started"], sys.modules["__main__"] = sys.modules["__main__"], script


def _run(argv: list[str]) -> None:
    """What `python ARGV` would do."""
    script = sys.modules["__main__"]
    # Both ways of being started put a first entry on the path, unless PYTHONSAFEPATH forbids it.
    first_entry = slice(0, 0 if getattr(sys.flags, "safe_path", False) else 1)
    # The waiting Python has held the place, and an import may have put something ahead of it.
    if os.devnull in sys.path:
        first_entry = slice(at := sys.path.index(os.devnull), at + 1)
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    source_file = own_code.install(argv[0])
    if argv[0] == "-m":
        sys.argv[:], sys.path[first_entry] = ["-m", *argv[2:]], [os.getcwd()]
        run_module(argv[1])
    elif os.path.isdir(argv[0]):
        sys.argv[:], sys.path[first_entry] = argv, [os.path.abspath(argv[0])]
        run_module("__main__", alter_argv=False)
    else:
        script.__file__ = path = os.path.abspath(argv[0])
        script.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
        sys.argv[:], sys.path[first_entry] = argv, [os.path.dirname(os.path.realpath(path))]
        with open(path if source_file == argv[0] else source_file, "rb") as source:
            code = compile(source.read(), path, "exec", dont_inherit=True)
        exec(code, script.__dict__)


def _report(error: BaseException, events: str | None) -> None:
    """A forked child has no `events`: it is not the rank."""
    frames = error.__traceback__
    while frames and (frames.tb_frame.f_globals is globals() or frames.tb_frame.f_globals is vars(runpy)):
        frames = frames.tb_next
    error.__traceback__ = frames
    if events:
        _tell_of(error, events)
    sys.excepthook(type(error), error, frames)


def _tell_of(error: BaseException, events: str) -> None:
    import traceback

    details = "".join(traceback.format_exception(error))
    try:
        message = f"{type(error).__name__}: {str(error).strip()}".rstrip(": ")
    except Exception:
        message = type(error).__name__
    tell(events, "exception", message=message[:2000], traceback=details[-16000:])


if __name__ == "__main__":
    main()
