"""How a keeper and its ranks reach the other nodes: directly, or through the run's SSH tunnel."""

import asyncio
import socket
from typing import TYPE_CHECKING

import psutil

from ..base.clock import in_time
from ..model.record import Notice
from ..model.spec import NodeSpec
from ..model.tunnel_plan import TunnelPlan

if TYPE_CHECKING:
    from ..tunnel.tunnel import Tunnel

TUNNEL_DOWN = "tunnel-down"
_DIAL_TIMEOUT = 1.5
_TUNNEL_DIAL_TIMEOUT = 15.0
"""Longer, as a relay says by itself when a link is down, and a route may have several."""


class Transport:
    """Direct, until `open` is given a tunnel."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._tunnel: Tunnel | None = None

    def open(self, plan: TunnelPlan | None, key: str, patience: float) -> None:
        """Bring the tunnel up, if there is one. Raises Refusal."""
        if plan and not self._tunnel:
            # Imported late, so that a direct run pays nothing for it.
            from ..tunnel.tunnel import Tunnel

            tunnel = Tunnel(plan, self._node, key, patience)
            tunnel.start()
            self._tunnel = tunnel

    def close(self) -> None:
        if self._tunnel:
            self._tunnel.close()

    @property
    def listen_address(self) -> str:
        """Where the run's listeners bind. Empty means every address."""
        return self._tunnel.address if self._tunnel else ""

    def owns(self, pid: int) -> bool:
        """Whether that process is part of the tunnel, which outlives each attempt."""
        return self._tunnel is not None and self._tunnel.owns(pid)

    async def connect(self, node: NodeSpec, urgent: bool = False) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Dial the keeper of `node`. An `urgent` connection does not queue behind bulk data.

        ConnectionRefusedError means that the keeper is gone. Any other OSError says nothing about it.
        """
        try:
            if self._tunnel:
                dialling = self._tunnel.open_connection(node.name, node.keeper_port, urgent)
                return await in_time(dialling, _TUNNEL_DIAL_TIMEOUT)
            return await in_time(asyncio.open_connection(node.address, node.keeper_port), _DIAL_TIMEOUT)
        except asyncio.TimeoutError:
            raise TimeoutError(f"{node.name} does not answer") from None

    def broken_links(self) -> list[str]:
        """The peers whose link has broken since the last call, ending the connections on it."""
        return self._tunnel.broken_links() if self._tunnel else []

    def trouble(self) -> Notice | None:
        """A warning while this node's logins to a peer fail."""
        if not self._tunnel or not (problems := self._tunnel.problems):
            return None
        text = f"the tunnel from {self._node} to {', '.join(problems)} is down, and is being tried again"
        detail = "\n".join(f"{peer}: {words}" for peer, words in list(problems.items())[:6])
        return Notice(TUNNEL_DOWN, self._node, text, detail, "`rankdeck net` tests each login.")


def own_addresses() -> tuple[str, ...]:
    """This machine's IP addresses, apart from loopback and link-local ones. Its ranks may connect from any of them."""
    listed = [each for addresses in psutil.net_if_addrs().values() for each in addresses]
    found = {each.address for each in listed if each.family in (socket.AF_INET, socket.AF_INET6)}
    return tuple(sorted(ip for ip in found if ip != "::1" and not ip.startswith(("127.", "fe80:"))))
