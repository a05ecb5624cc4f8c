"""Offers to carry the ranks' traffic through SSH, where the network has stopped a launch."""

from collections.abc import Sequence

from ...runner.findings import Finding
from ...runner.network.rules.tunnel_offer import EXPLANATION, SETTING, is_cured, offers_tunnel
from ..screens.dialogs import Confirm
from .ui import ActionUi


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
