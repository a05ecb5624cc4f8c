"""Picks up an edited cluster.toml, unless it is broken, and offers to turn the tunnel on in it."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from ...runner.config import FILE_NAME, Config, load_config
from ...runner.errors import RankdeckError
from ...runner.findings import Finding
from ...runner.network.rules.tunnel_offer import EXPLANATION, SETTING, is_cured, offers_tunnel
from ..screens.dialogs import Confirm
from .ui import ActionUi

INTERVAL = 0.5


def path_of(config: Config) -> Path:
    """Where the file is, or would be."""
    return config.path or config.root / FILE_NAME


async def watch(ui: ActionUi) -> None:
    path = path_of(ui.state.cluster.config)
    loaded = _stamp(path)
    while True:
        before = _stamp(path)
        await asyncio.sleep(INTERVAL)
        # Editors save in several steps, so wait until the file has stopped changing.
        if loaded != before == _stamp(path):
            loaded = before
            await _reload(ui, path)


async def adopt(ui: ActionUi, config: Config) -> None:
    """Use `config` from now on."""
    ui.state.config_problem = None
    ui.state.left_out &= config.nodes.keys()
    ui.use_keys(config)
    await ui.state.cluster.reload(config)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


async def _reload(ui: ActionUi, path: Path) -> None:
    try:
        config = load_config(path)
    except RankdeckError as error:
        summary = f"{path.name} has a mistake; its last good version stays in use"
        ui.state.config_problem = Finding("config-invalid", "error", None, summary, error.message, error.fix)
        ui.tell(f"{path.name} was not loaded", f"{error.message} {error.fix}", "error")
        ui.bell()
        return
    if ui.state.config_problem or config != ui.state.cluster.config:
        await adopt(ui, config)
        ui.tell(f"{path.name} was reloaded")


async def offer_tunnel(ui: ActionUi, findings: Sequence[Finding]) -> bool:
    """Ask, if `findings` call for it. True once cluster.toml and the cluster are set to use the tunnel."""
    cluster = ui.state.cluster
    if not ((path := cluster.config.path) and offers_tunnel(findings)):
        return False
    fault = next(filter(is_cured, findings)).summary
    text = f"{fault} {EXPLANATION} This writes {SETTING} to {path.name}."
    if not await ui.ask(Confirm("Train through SSH?", text, "Use the tunnel", enter=False)):
        return False
    from ...runner.config.edit import set_tunnel

    await cluster.reload(set_tunnel(path, "auto"))
    return True
