"""Typer's command classes, with plainer help and a quicker start."""

import functools
import re
import typing
from collections.abc import Callable
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup


class Command(TyperCommand):
    """Help that shows each argument as its `metavar` is written, without added brackets or Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(param.metavar) for param in self.params if isinstance(param, TyperArgument))]

    def get_help(self, ctx: Any) -> str:
        return re.sub(r" <(list\[str\]|str|path)>", "", super().get_help(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _spare_validation(self, ctx)
        return super().parse_args(ctx, args)


class CommandGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _spare_validation(self, ctx)
        return super().parse_args(ctx, args)


def _spare_validation(command: Any, ctx: Any) -> None:
    """Typer imports pydantic, a sixth of a short command's time, to check even text and what was left out."""
    hints = typing.get_type_hints(command.callback)
    for param in command.get_params(ctx):
        is_text = hints.get(param.name) == str | None
        param.process_value = functools.partial(_processed, param, param.process_value, is_text)


def _processed(param: Any, validate: Callable[[Any, Any], Any], is_text: bool, ctx: Any, value: Any) -> Any:
    if param.required or not (value is None or isinstance(value, bool) or (is_text and isinstance(value, str))):
        return validate(ctx, value)
    if param.multiple or param.nargs == -1:
        return ()
    return param.callback(ctx, param, value) if param.callback else value
