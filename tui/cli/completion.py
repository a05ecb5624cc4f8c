"""Names for the shell's Tab key. They come from cluster.toml alone, so no node is contacted."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ...runner.errors import RankdeckError

if TYPE_CHECKING:
    from ...runner.config import Config


def _config(context: typer.Context) -> "Config | None":
    from ...runner.config import find_config, load_config

    named = context.params.get("config") or context.find_root().params.get("config")
    try:
        path = Path(named).expanduser() if named else find_config(Path.cwd())
        return load_config(path) if path else None
    except (RankdeckError, OSError):
        return None


def job_names(context: typer.Context, incomplete: str) -> list[str]:
    config = _config(context)
    return [job for job in (config.jobs if config else ()) if job.startswith(incomplete)]


def node_names(context: typer.Context, incomplete: str) -> list[str]:
    """Completes the last name of `a,b`."""
    config = _config(context)
    *before, last = incomplete.split(",")
    nodes = [node for node in (config.nodes if config else ()) if node.startswith(last) and node not in before]
    return [",".join([*before, node]) for node in nodes]
