"""What runs inside a rank, beside the script, to watch it or to speed it up."""

import os
import sys
from types import ModuleType

from .late_imports import when_imported


def install() -> None:
    """Prepare the timing, the watch on saves, and what the job asks for.

    Each hook is loaded once the script has imported what it needs.
    """
    from .saves import saves

    saves.start(os.environ["RANKDECK_EVENTS"])
    when_imported("torch", _time_steps)
    if mode := os.environ.pop("RANKDECK_COMPRESS", None):
        when_imported("torch", lambda _: _compress(mode))
    if os.environ.pop("RANKDECK_BALANCE", None):
        when_imported("torch", _expect_trainer)
        when_imported("transformers.trainer", _balance)


def _time_steps(_: ModuleType) -> None:
    try:
        from .timing import stopwatch

        stopwatch.start()
    except Exception as error:
        print(f"rankdeck: steps cannot be timed with this torch ({error})", file=sys.stderr, flush=True)


def _compress(mode: str) -> None:
    from .compress import Compression

    Compression(mode).install()


def _expect_trainer(_: ModuleType) -> None:
    from .balance import expect_trainer

    expect_trainer()


def _balance(module: ModuleType) -> None:
    from .balance import balance_training

    balance_training(module.Trainer)
