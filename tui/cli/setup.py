"""`rankdeck setup`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from . import common, output
from .output import UNKNOWN

if TYPE_CHECKING:
    from ...runner.setup import Result, SetupPlan

EXAMPLE = "rankdeck setup --torch 2.7.1+cu128"


def setup(
    config: common.ConfigOption = None,
    nodes: common.NodesOption = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="FILE", help="Else requirements.txt, pyproject.toml, environment.yml or setup.py."
        ),
    ] = None,
    torch: Annotated[
        str | None,
        typer.Option(
            "--torch", metavar="BUILD", help="Such as 2.7.1, 2.7.1+cu128, cpu or auto. Replaces the project's pin."
        ),
    ] = None,
    torch_index: Annotated[
        str | None, typer.Option("--torch-index", metavar="URL", help="A mirror of PyTorch's wheel index.")
    ] = None,
    wheels: Annotated[
        Path | None,
        typer.Option("--wheels", metavar="DIR", help="Install offline, from this folder of wheels on this machine."),
    ] = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Build anew even where it is up to date.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done.")] = False,
) -> None:
    """Build the same Python environment on every node."""
    from ...runner.setup import SetupOptions, make_plan, set_up

    options = SetupOptions(common.split_nodes(nodes), file, wheels, torch, torch_index, rebuild)
    if dry_run:
        ok = _show_plan(common.connected(common.load(config), lambda cluster: make_plan(cluster, options)))
    else:
        common.require_writable()
        ok = _show_result(
            common.connected(common.load(config), lambda cluster: set_up(cluster, options, output.report))
        )
    raise typer.Exit(0 if ok else 1)


def _show_plan(plan: "SetupPlan") -> bool:
    from ...runner.setup import describe, intention
    from ...runner.setup.recipes import pip_lines
    from ...runner.text import redact

    for line in describe(plan):
        output.data(line)
    output.data(redact(f"pip gets: {', '.join(pip_lines(plan.order))}", ()))
    for node in plan.nodes:
        output.data(f"{node}: {intention(plan, node)}")
    for error in dict.fromkeys(plan.failed.values()):
        output.error(error)
    return not plan.failed


def _show_result(result: "Result") -> bool:
    rows = [
        (node, outcome.state, outcome.python or UNKNOWN, outcome.torch or UNKNOWN, outcome.detail)
        for node, outcome in result.nodes.items()
    ]
    output.table(("NODE", "STATE", "PYTHON", "TORCH", ""), rows)
    for package, versions in result.differences.items():
        output.note(f"{package} differs: {', '.join(f'{version} on {node}' for node, version in versions.items())}.")
    if "torch" in result.differences:
        output.note("Nodes must have the same torch. Remove `python` from a node, and `setup` builds for it too.")
    elif result.differences:
        output.note("Pin those packages to a version that every node can install.")
    for error in result.errors:
        output.error(error)
    ready = sum(outcome.state in ("built", "up to date") for outcome in result.nodes.values())
    if result.ok and ready:
        same = "Every node that was set up has the same versions. " if ready > 1 and not result.differences else ""
        output.note(f"{same}Next: rankdeck run")
    elif result.errors and ready:
        output.note("The other nodes are ready. `rankdeck setup` again does only what is left.")
    return result.ok
