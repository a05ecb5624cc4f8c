"""Failures that a user can act on. They are shown as a message and a fix, never as a traceback."""


class RankdeckError(Exception):
    """Something went wrong out in the cluster."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix


class UsageError(RankdeckError):
    """The command line or a file that the user wrote is wrong."""
