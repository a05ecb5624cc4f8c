"""Typer's command class, with plainer help."""

import re
from typing import Any

from typer.core import TyperArgument, TyperCommand


class Command(TyperCommand):
    """Help that shows each argument as its `metavar` is written, without added brackets or Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(param.metavar) for param in self.params if isinstance(param, TyperArgument))]

    def get_help(self, ctx: Any) -> str:
        return re.sub(r" <(list\[str\]|str|path)>", "", super().get_help(ctx))
