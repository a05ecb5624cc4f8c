"""Which nodes log in to which, and the way from one node to another over those links. Pure, and free of secrets."""

import collections
from collections.abc import Collection, Iterable
from dataclasses import dataclass

INTERFACE = "rankdeck0"
"""The interface that rank/tunnel.c makes up."""
VARIABLE = "RANKDECK_TUNNEL"
"""See rank/preload.py."""
ENTRY = "127.62.0.1"
"""Where relays wait for sshd. Mirrored WSL2 sends 127.0.0.1 through Windows, where a closed port hangs."""


def rank_environment(address: str) -> dict[str, str]:
    """The variables that send a rank's traffic through the tunnel. They must win over the user's own."""
    return {
        VARIABLE: address,
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "NCCL_SOCKET_IFNAME": f"={INTERFACE}",
        "NCCL_SOCKET_FAMILY": "AF_INET",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
    }


@dataclass(frozen=True)
class TunnelNode:
    """`address` is the loopback address that stands for the node. Its relay listens on `port` of `entry`.

    Peers log in as `user`, with the private half of `public_key`, and accept only `host_keys`.
    """

    name: str
    machine: str
    address: str
    port: int
    user: str = ""
    host_keys: tuple[str, ...] = ()
    public_key: str = ""
    entry: str = "127.0.0.1"
    """The default is for stored plans that lack the field."""


@dataclass(frozen=True)
class TunnelLink:
    """`client` logs in to `server`'s sshd at `ip` and `port`; it then carries connections both ways.

    Nodes on one machine need no SSH, and their link has no `ip`.
    """

    client: str
    server: str
    ip: str = ""
    port: int = 0

    @property
    def ends(self) -> frozenset[str]:
        return frozenset((self.client, self.server))


@dataclass(frozen=True)
class TunnelPlan:
    nodes: tuple[TunnelNode, ...]
    links: tuple[TunnelLink, ...] = ()

    def node(self, name: str) -> TunnelNode:
        return next(node for node in self.nodes if node.name == name)

    @property
    def servers(self) -> list[TunnelNode]:
        """The nodes that others log in to, which need a line in authorized_keys."""
        return [node for node in self.nodes if any(link.server == node.name and link.ip for link in self.links)]


def routes_from(
    source: str, links: Iterable[TunnelLink], down: Collection[frozenset[str]] = ()
) -> dict[str, tuple[str, ...]]:
    """For each node that `source` can reach without the links in `down`, the nodes on the way, ending with itself.

    A route has the fewest SSH links.
    """
    neighbours: dict[str, list[tuple[str, bool]]] = collections.defaultdict(list)
    for link in links:
        if link.ends not in down:
            neighbours[link.client].append((link.server, bool(link.ip)))
            neighbours[link.server].append((link.client, bool(link.ip)))
    routes: dict[str, tuple[str, ...]] = {}
    waiting = collections.deque([(source, tuple[str, ...]())])
    while waiting:
        node, route = waiting.popleft()
        if node in routes:
            continue
        routes[node] = route
        steps = [(peer, (*route, peer), over_ssh) for peer, over_ssh in neighbours[node] if peer not in routes]
        waiting.extend((peer, longer) for peer, longer, over_ssh in steps if over_ssh)
        waiting.extendleft((peer, longer) for peer, longer, over_ssh in steps if not over_ssh)
    return routes
