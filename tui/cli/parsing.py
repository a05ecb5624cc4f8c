"""Typer's command class, with plainer help, and the words after `--`."""

import re
import sys
from typing import Any

from typer.core import TyperArgument, TyperCommand

from ...runner.errors import UsageError


def name_and_arguments(words: list[str] | None) -> tuple[str | None, list[str]]:
    """Split a command's `words` into the name before `--`, if there is one, and the script's arguments after it."""
    # The parser drops the `--` itself.
    args = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    names = (words or [])[: len(words or []) - len(args)]
    if len(names) > 1:
        raise UsageError(f"`{names[1]}` is one word too many.", "Put the script's own arguments after --.")
    return names[0] if names else None, args


class Command(TyperCommand):
    """Help that shows each argument as its `metavar` is written, without added brackets or Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(param.metavar) for param in self.params if isinstance(param, TyperArgument))]

    def get_help(self, ctx: Any) -> str:
        return re.sub(r" <(list\[str\]|str|path)>", "", super().get_help(ctx))
