"""The commands. Their modules import the rest of rankdeck only once they run, so that `--help` is quick."""

from .app import main

__all__ = ["main"]
