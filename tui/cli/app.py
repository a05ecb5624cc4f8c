"""The `rankdeck` command: its subcommands, and what a failure looks like."""

import gc
import importlib
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

from ...runner.errors import RankdeckError, UsageError
from . import common, output

# Each is the function of that name in the module of that name; a trailing _ avoids a keyword.
COMMANDS = (
    *("demo", "status", "run", "stop", "restart", "attach", "runs", "logs", "stacks", "debug"),
    *("doctor", "net", "explain", "plan", "init", "add", "import_", "setup", "sync", "pull", "exec_"),
    *("queue", "wait", "resume", "retry", "show", "compare", "clean"),
)


app = typer.Typer(
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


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


@app.callback(invoke_without_command=True, epilog="Example: rankdeck -c ~/project/cluster.toml")
def screen(
    context: typer.Context,
    config: common.ConfigOption = None,
    readonly: Annotated[bool, typer.Option("--readonly", help="Disable everything that changes a node.")] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Turn a few mismatched computers into a PyTorch cluster. With no command, open the screen."""
    common.invocation.config, common.invocation.readonly = config, readonly
    if version:
        from importlib.metadata import version as installed

        output.data(f"rankdeck {installed('rankdeck')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        _open_screen(config, readonly)


def _open_screen(path: Path | None, readonly: bool) -> None:
    config = common.load_or_local(path)
    if not common.has_terminal():
        raise UsageError("The screen needs a terminal.", "In a script, use a command such as `rankdeck status`.")
    from ..app import open_screen

    gc.enable()
    open_screen(config, readonly=readonly)


def register_commands() -> None:
    for name in COMMANDS:
        module = importlib.import_module(f".{name}", __package__)
        app.command(name.rstrip("_"), cls=Command, epilog=f"Example: {module.EXAMPLE}")(getattr(module, name))


def main() -> None:
    if sys.platform == "win32":
        sys.exit("rankdeck does not run on Windows itself: run it inside WSL2. `wsl --install` sets that up.")
    # Imports make no garbage. Collecting through them, and again at exit, is a seventh of the CPU time of `status`.
    gc.disable()
    register_commands()
    try:
        app(prog_name="rankdeck")
    except RankdeckError as error:
        if not (isinstance(error, output.Unwritable) and error.expected):
            output.error(error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    finally:
        gc.freeze()
        try:
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
