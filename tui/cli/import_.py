"""`rankdeck import`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from . import common, output

EXAMPLE = "rankdeck import launch.sh --hosts dev@laptop.lan,attic"


def import_(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A hostfile, an Accelerate config or launch lines; - reads stdin.")
    ],
    config: common.ConfigOption = None,
    hosts: Annotated[
        str | None,
        typer.Option("--hosts", metavar="A,B", help="The machines that the input does not name, or all; by rank."),
    ] = None,
    job: Annotated[str | None, typer.Option("--job", metavar="NAME", help="The job's name; else its script's.")] = None,
    command: Annotated[
        str | None, typer.Option("--command", metavar="TEXT", help="The job's script and arguments.")
    ] = None,
    launcher: Annotated[
        str | None, typer.Option("--launcher", metavar="NAME", help="torchrun (the default), node, env or mpirun.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the tables instead of writing them.")] = False,
) -> None:
    """Turn the way you launch today into nodes and a job. It contacts no machine."""
    from ...runner.config import FILE_NAME
    from ...runner.config.text_files import MAX_BYTES, decode_text, read_text
    from ...runner.enrol.adopt import adopt
    from ...runner.enrol.importers.tables import Additions

    if not dry_run:
        common.require_writable()
    if file == "-":
        if sys.stdin.isatty():
            output.note("Paste the lines, then press Ctrl-D.")
        source = "The input"
        text = decode_text(sys.stdin.buffer.read(MAX_BYTES + 1), source)
    else:
        source, text = file, read_text(Path(file))
    given = Additions(common.split_nodes(hosts) or (), job, command, launcher)
    path = common.config_path(config) or Path(FILE_NAME)
    addition = adopt(text, source, path, given, output.report, dry_run=dry_run)
    if dry_run:
        output.data(addition.rstrip("\n"))
