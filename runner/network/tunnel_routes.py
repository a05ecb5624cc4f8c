"""Chooses a tunnel's addresses and ports, the logins worth trying, and the links to keep. Pure."""

import dataclasses
import ipaddress
import itertools
import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ..agent.model.tunnel_plan import ENTRY, TunnelLink, TunnelNode, routes_from
from ..agent.tunnel.trial import TunnelFacts
from .addresses import Host, candidates

ALL_PAIRS_UP_TO = 8
_MOST_ADDRESSES = 3
_FIRST_PORTS = range(10000, 22000)
"""Below the ephemeral ports. Each stands for one block of addresses, so runs on a machine differ in both."""
_FIRST_BLOCK, _BLOCK_SIZE = ipaddress.IPv4Address("127.64.0.0"), 1024
Pair = tuple[str, str]


@dataclass(frozen=True)
class TunnelHost:
    """A node as a client and a server of SSH.

    `reached` is the address and port at which the operator logged in, if it did so directly. `sshd_port` is the one
    that sshd itself listens on, and None where there is no sshd. `host_keys` are what the operator can vouch for.
    """

    host: Host
    facts: TunnelFacts
    reached: tuple[str, int] | None
    sshd_port: int | None
    host_keys: tuple[str, ...]
    is_operator: bool = False

    @property
    def name(self) -> str:
        return self.host.name


def place_nodes(hosts: Sequence[TunnelHost], chance: random.Random) -> tuple[TunnelNode, ...]:
    """A loopback address and a relay port for each node, at random, so that other tunnels keep clear of them."""
    taken = {port for each in hosts for port in each.facts.taken_ports}
    nodes = [TunnelNode(each.name, each.host.identity, "", 0, each.facts.user, each.host_keys) for each in hosts]
    return placed_anew(nodes, taken, chance)


def placed_anew(nodes: Sequence[TunnelNode], taken: set[int], chance: random.Random) -> tuple[TunnelNode, ...]:
    """`nodes` at other addresses, and at ports that are not `taken`."""
    offers = chance.sample(_FIRST_PORTS, 100)
    first_port = next((port for port in offers if taken.isdisjoint(range(port, port + len(nodes)))), offers[0])
    block = _FIRST_BLOCK + _FIRST_PORTS.index(first_port) * _BLOCK_SIZE
    return tuple(
        dataclasses.replace(node, address=str(block + (index + 1) % _BLOCK_SIZE), port=first_port + index, entry=ENTRY)
        for index, node in enumerate(nodes)
    )


def wanted_pairs(nodes: Sequence[str]) -> list[Pair]:
    """The pairs that should have a link of their own: in a small cluster, all.

    A link costs each end a few processes. So in a large cluster a node links to those 1, 2, 4... places away in rank
    order. That covers a ring all-reduce, and leaves several short routes between any two nodes.
    """
    count = len(nodes)
    steps = {1 << power for power in range(count.bit_length())}
    return [
        (nodes[low], nodes[high])
        for low, high in itertools.combinations(range(count), 2)
        if count <= ALL_PAIRS_UP_TO or not steps.isdisjoint((high - low, count - high + low))
    ]


def logins_to_try(client: TunnelHost, server: TunnelHost, hosts: Sequence[Host]) -> list[TunnelLink]:
    """The places where `client` might find `server`'s sshd, likeliest first."""
    if not (client.facts.has_client and server.sshd_port and server.host_keys and server.facts.user):
        return []
    own = [(each.ip, server.sshd_port) for each in candidates(server.host, hosts)[:_MOST_ADDRESSES]]
    # An address that the client has too, as two machines behind NAT may, would lead back to the client.
    places = [place for place in own if place[0] not in client.host.owned]
    if server.reached and (client.is_operator or not ipaddress.ip_address(server.reached[0]).is_loopback):
        is_forwarded = server.reached[0] not in server.host.owned
        is_near = bool(server.host.pinned or client.host.subnets & server.host.subnets)
        places.insert(0 if is_forwarded and not is_near else len(places), server.reached)
    return [TunnelLink(client.name, server.name, ip, port) for ip, port in dict.fromkeys(places)]


def choose_links(working: Iterable[TunnelLink]) -> tuple[TunnelLink, ...]:
    """Keep the first working login of each pair. One login carries both directions."""
    chosen: dict[frozenset[str], TunnelLink] = {}
    for link in working:
        chosen.setdefault(link.ends, link)
    return tuple(chosen.values())


def groups(nodes: Sequence[str], links: Collection[TunnelLink]) -> list[list[str]]:
    """The nodes that can reach each other, the largest group first. A whole tunnel has one group."""
    found: list[list[str]] = []
    for node in nodes:
        if not any(node in group for group in found):
            reached = routes_from(node, links)
            found.append([other for other in nodes if other in reached])
    return sorted(found, key=len, reverse=True)


def pairs_apart(nodes: Sequence[str], links: Collection[TunnelLink]) -> list[Pair]:
    """The pairs that have no route."""
    group_of = {node: index for index, group in enumerate(groups(nodes, links)) for node in group}
    return [(one, other) for one, other in itertools.combinations(nodes, 2) if group_of[one] != group_of[other]]
