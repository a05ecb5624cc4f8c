"""Errors that the user can fix. They are printed as a message, without a traceback."""

import importlib
import sys
from typing import Any

_DISTRIBUTIONS = {"PIL": "pillow"}


class TrainError(Exception):
    """The run cannot go on."""

    exit_status = 1


class UsageError(TrainError):
    """The flags, or what they name, are wrong."""

    exit_status = 2


def require(module: str, purpose: str) -> Any:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        top = module.partition(".")[0]
        package = _DISTRIBUTIONS.get(top, top)
        raise TrainError(
            f"{purpose} needs {package}, which cannot be imported ({error}). "
            f"Install it: {sys.executable} -m pip install {package}"
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose later lines are usually advice meant for programmers."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
