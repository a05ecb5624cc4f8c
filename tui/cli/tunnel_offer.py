"""Asks on the terminal whether to carry the ranks' traffic through SSH, and writes the answer to cluster.toml."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ...runner.errors import ChecksFailed
from ...runner.findings import Finding
from ...runner.network.rules.tunnel_offer import EXPLANATION, SETTING, is_cured, offers_tunnel
from ...runner.nodes.cluster import Cluster
from . import common, output
from .prompts import ask, terminal_prompter

T = TypeVar("T")
_ANSWERS = {"y": "auto", "yes": "auto", "never": "never"}


async def offer_tunnel(cluster: Cluster, findings: Sequence[Finding]) -> bool:
    """Ask, if `findings` call for it and someone can answer. True once `cluster` is set to use the tunnel."""
    path = cluster.config.path
    can_ask = common.has_terminal() and terminal_prompter() and not common.invocation.readonly
    if not (path and can_ask and offers_tunnel(findings)):
        return False
    from ...runner.config.edit import set_tunnel

    faults = [found.summary for found in findings if is_cured(found)][:4]
    question = "\n".join([*faults, EXPLANATION, f"Use the tunnel, and write {SETTING} to {path.name}? [y/N/never] "])
    if not (value := _ANSWERS.get((await ask(question)).strip().lower())):
        return False
    await cluster.reload(set_tunnel(path, value))
    output.note(f'Wrote tunnel = "{value}" to {path}.')
    return value == "auto"


async def offering_tunnel(cluster: Cluster, launch: Callable[[], Awaitable[T]]) -> T:
    """Call `launch`, and once more if the network stopped it and the user takes the tunnel."""
    try:
        return await launch()
    except ChecksFailed as refusal:
        if not await offer_tunnel(cluster, refusal.findings):
            raise
    return await launch()
