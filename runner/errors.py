"""Failures that a user can act on. They are shown as a message and a fix, never as a traceback."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .findings import Finding


class RankdeckError(Exception):
    """Something went wrong out in the cluster. `findings` give the detail, where there is more."""

    def __init__(self, message: str, fix: str = "", findings: Sequence["Finding"] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.findings = findings


class ChecksFailed(RankdeckError):
    """A launch was refused for findings that the user may override."""


class UsageError(RankdeckError):
    """The command line or a file that the user wrote is wrong."""
