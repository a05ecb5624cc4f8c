"""`rankdeck pull`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import RankdeckError
from ...runner.text import plural, size
from . import common, output

if TYPE_CHECKING:
    from ...runner.sync.fetch import Fetched

EXAMPLE = "rankdeck pull checkpoints --nodes laptop"
_NAMED = 20


def pull(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Files, folders or patterns; else all that sync did not write."),
    ] = None,
    nodes: common.NodesOption = None,
    to: Annotated[
        Path | None, typer.Option("--to", metavar="DIR", help="Fetch into DIR/NODE instead of pulled/NODE.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace files that you changed here, keeping a backup.")
    ] = False,
    config: common.ConfigOption = None,
) -> None:
    """Fetch the nodes' outputs into pulled/NODE."""
    from ...runner.sync.pull import pull as fetch

    settings = common.load(config)
    names = settings.select(common.split_nodes(nodes))
    results = common.connected(
        settings, lambda cluster: fetch(cluster, names, output.report, paths or (), to, overwrite)
    )
    failures = [result for result in results.values() if isinstance(result, RankdeckError)]
    fetched = []
    for name, result in results.items():
        if result is None:
            output.data(f"{name}: nothing to fetch; it uses the project folder itself")
        elif not isinstance(result, RankdeckError):
            fetched.append(result)
            _show(name, result)
    absent = [path for path in fetched[0].absent if all(path in each.absent for each in fetched)] if fetched else []
    if absent and None not in results.values():
        failures.append(
            RankdeckError(f"No node has {', '.join(absent)}.", "`rankdeck exec -- ls` shows what they have.")
        )
    for failure in failures:
        output.error(failure)
    raise typer.Exit(1 if failures or any(result.missed for result in fetched) else 0)


def _show(node: str, result: "Fetched") -> None:
    if result.written:
        output.data(f"{node}: {plural(result.written, 'file')} ({size(result.size)}) fetched into {result.folder}")
    elif result.missed or result.found == len(result.links):
        output.data(f"{node}: nothing fetched" if result.missed else f"{node}: nothing to fetch")
    else:
        output.data(f"{node}: {result.folder} is up to date")
    if result.backup:
        output.note(f"  The copies that were here are in {result.backup}")
    lines = [
        *(f"{path} was not fetched: {reason}" for path, reason in result.missed.items()),
        *(f"{path} links out of the folder, to {to}; name it to fetch that" for path, to in result.links.items()),
    ]
    for line in itertools.islice(lines, _NAMED):
        output.note(f"  {line}")
    if len(lines) > _NAMED:
        output.note(f"  and {len(lines) - _NAMED:,} more")
    if result.clashes:
        output.note("  `rankdeck pull --overwrite` replaces your versions and keeps a backup.")
