"""Which of a node's addresses could carry training, best first. Pure."""

import functools
import ipaddress
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..agent.network.facts import Address, Interface, NetworkFacts

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_TAILNET = ipaddress.ip_network("100.64.0.0/10")
_KIND_ORDER = ("cable", "wifi", "tunnel", "virtual", "loopback")
_KIND_WORDS = {"wifi": "Wi-Fi", "virtual": "virtual bridge"}
_USUAL_MBIT = 1000


@functools.lru_cache(4096)
def subnet(address: Address) -> Network:
    """The subnet of an address. Tailscale gives each machine a /32, although all of them are neighbours."""
    parsed = ipaddress.ip_interface(str(address))
    return _TAILNET if address.prefix == 32 and parsed.ip in _TAILNET else parsed.network


def plain_ip(text: str | None) -> str | None:
    """`text` as a node would report it, or None if it is no address."""
    try:
        ip = ipaddress.ip_address((text or "").strip("[]").partition("%")[0])
    except ValueError:
        return None
    return str(getattr(ip, "ipv4_mapped", None) or ip)


@dataclass(frozen=True)
class Candidate:
    address: Address
    interface: Interface

    @property
    def ip(self) -> str:
        return self.address.ip

    @property
    def family(self) -> int:
        return 6 if ":" in self.ip else 4

    @property
    def device(self) -> str:
        """The interface's name without an alias's label, quoted for a shell."""
        return shlex.quote(self.interface.name.partition(":")[0])

    @property
    def gloo_ip(self) -> str:
        """The address that Gloo would use. It is given an interface, and binds that one's first address."""
        return self.interface.addresses[0].ip

    @property
    def medium(self) -> str:
        """The kind and speed of the link, such as `cable, 1 Gbit/s`."""
        kind, speed = self.interface.kind, self.interface.speed
        if not speed:
            return _KIND_WORDS.get(kind, kind)
        return f"{kind}, {speed / 1000:g} Gbit/s" if speed >= 1000 else f"{kind}, {speed} Mbit/s"


@dataclass(frozen=True)
class Host:
    """A node as the network sees it. `reached_at` is where SSH found it; `address` and `interface` are its keys."""

    name: str
    identity: str
    facts: NetworkFacts
    reached_at: str | None = None
    address: str | None = None
    interface: str | None = None
    wsl: bool = False
    has_gpu: bool = False

    @functools.cached_property
    def owned(self) -> dict[str, Candidate]:
        # Interfaces that are up come last, and so win where an address is on two.
        interfaces = sorted(self.facts.interfaces, key=lambda interface: interface.up)
        return {address.ip: Candidate(address, nic) for nic in interfaces for address in nic.addresses}

    @functools.cached_property
    def usable(self) -> tuple[Candidate, ...]:
        """The addresses that another machine could dial."""
        return tuple(
            candidate
            for candidate in self.owned.values()
            if candidate.interface.up
            and candidate.interface.kind != "loopback"
            and not candidate.ip.startswith(("fe80:", "127."))
        )

    @functools.cached_property
    def subnets(self) -> frozenset[Network]:
        return frozenset(subnet(candidate.address) for candidate in self.usable)

    @functools.cached_property
    def pinned(self) -> tuple[Candidate, ...]:
        """The addresses that agree with the node's keys. Empty without keys, or where they are wrong."""
        return tuple(
            candidate
            for candidate in self.usable
            if (self.address or self.interface)
            and (not self.address or candidate.ip == plain_ip(self.address))
            and (not self.interface or candidate.interface.name == self.interface)
        )


def carries_ssh(candidate: Candidate, host: Host, hosts: Iterable[Host]) -> bool:
    """Whether SSH reached the node there or, for one that needs no SSH, reached a peer in the same subnet."""
    if host.reached_at:
        return candidate.ip == host.reached_at
    reached = (peer.owned[peer.reached_at] for peer in hosts if peer.reached_at in peer.owned and peer.reached_at)
    return any(subnet(other.address) == subnet(candidate.address) for other in reached)


def candidates(host: Host, hosts: Sequence[Host]) -> list[Candidate]:
    """The addresses worth trying, best first. A key that is wrong is ignored here, and reported elsewhere."""
    peers = [peer for peer in hosts if peer.identity != host.identity]

    def serves_a_peer(candidate: Candidate) -> bool:
        """Whether a peer is behind this interface. A bridge for containers or guests is useless otherwise."""
        network = subnet(candidate.address)
        return any(
            other.interface.kind != "virtual" and subnet(other.address) == network
            for peer in peers
            if network in peer.subnets
            for other in peer.usable
        )

    def order(candidate: Candidate) -> tuple[object, ...]:
        network, interface = subnet(candidate.address), candidate.interface
        neighbours = sum(network in peer.subnets for peer in peers)
        reached = carries_ssh(candidate, host, peers)
        return (
            any(candidate.ip in peer.owned for peer in peers),
            neighbours < len(peers) and not reached,
            candidate.ip != candidate.gloo_ip,
            _KIND_ORDER.index(interface.kind),
            -neighbours,
            -(interface.speed or _USUAL_MBIT),
            not reached,
            candidate.family,
        )

    found = [each for each in host.usable if each.interface.kind != "virtual" or serves_a_peer(each)]
    return sorted(host.pinned or found or host.usable, key=order)
