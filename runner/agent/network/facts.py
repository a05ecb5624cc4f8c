"""What can be read about a node's network without root and without starting a program."""

import contextlib
import ipaddress
import os
import re
import shutil
import socket
import sys
from dataclasses import dataclass
from typing import Literal

import psutil

from ..base import codec
from ..base.codec import Malformed
from ..base.environment import in_container
from ..machine import system_files
from ..machine.system_files import output

Kind = Literal["cable", "wifi", "tunnel", "virtual", "loopback"]
"""`virtual` is a bridge for the machine's own containers or guests."""
Firewall = Literal["ufw", "firewalld", "nftables", "iptables"]

_VIRTUAL = re.compile(r"docker|br-[0-9a-f]{6}|virbr|podman|cni|flannel|cali|lx[cd]br|incusbr|vmnet|vboxnet")
_TUNNEL = re.compile(r"tailscale|wg|zt|tun|tap|ppp|vpn|nordlynx")
_NO_LINK_LAYER = "65534"
_UNITS: dict[str, Firewall] = {
    "firewalld": "firewalld",
    "nftables": "nftables",
    "iptables": "iptables",
    "netfilter-persistent": "iptables",
}


def require_ip(text: str) -> None:
    """Refuse anything but an IP address, because addresses end up in commands that users paste."""
    try:
        ipaddress.ip_address(text.replace("%", " "))
    except ValueError:
        raise Malformed(f"{text!r} is no IP address") from None


@dataclass(frozen=True)
class Address:
    ip: str
    prefix: int

    def __post_init__(self) -> None:
        require_ip(self.ip)
        if not 0 <= self.prefix <= (128 if ":" in self.ip else 32):
            raise Malformed(f"/{self.prefix} is no prefix")

    def __str__(self) -> str:
        return f"{self.ip}/{self.prefix}"


@dataclass(frozen=True)
class Interface:
    """`addresses` are in the order in which Gloo and NCCL see them. `speed` is the negotiated Mbit/s."""

    name: str
    kind: Kind
    addresses: tuple[Address, ...]
    up: bool = True
    mtu: int | None = None
    speed: int | None = None


@dataclass(frozen=True)
class Route:
    destination: str
    gateway: str | None
    interface: str
    metric: int


@dataclass(frozen=True)
class ListeningPort:
    """A port that something listens on. The process is known only if it is the user's own."""

    ip: str
    port: int
    pid: int | None = None
    command: str | None = None


@dataclass(frozen=True)
class NetworkFacts:
    """`firewall` is the one that is switched on. None proves nothing: only root sees rules loaded by hand."""

    interfaces: tuple[Interface, ...]
    routes: tuple[Route, ...] = ()
    ephemeral: tuple[int, int] | None = None
    firewall: Firewall | None = None
    has_nft: bool = True
    in_container: bool = False
    listening: tuple[ListeningPort, ...] | None = None


def network_facts(with_listening: bool = True) -> NetworkFacts:
    """Read the node's network settings. Finding the listening ports is slow, as it looks at every process."""
    ports = system_files.text("/proc/sys/net/ipv4/ip_local_port_range").split()
    return NetworkFacts(
        interfaces=_interfaces(),
        routes=parse_routes(system_files.text("/proc/net/route"), system_files.text("/proc/net/ipv6_route")),
        ephemeral=(int(ports[0]), int(ports[1])) if ports else None,
        firewall=_firewall(),
        has_nft=bool(shutil.which("nft", path="/usr/sbin:/sbin:/usr/bin:/usr/local/sbin")),
        in_container=in_container(),
        listening=listening_ports() if with_listening else None,
    )


def listening_ports() -> tuple[ListeningPort, ...]:
    found = set()
    for connection in psutil.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr:
            command = None
            with contextlib.suppress(psutil.Error):
                # The name alone: arguments may hold secrets.
                command = psutil.Process(connection.pid).name() if connection.pid else None
            found.add(ListeningPort(connection.laddr.ip, connection.laddr.port, connection.pid, command))
    return tuple(sorted(found, key=lambda entry: (entry.port, entry.ip)))


def _interfaces() -> tuple[Interface, ...]:
    found = []
    for name, entries in psutil.net_if_addrs().items():
        addresses = tuple(
            Address(entry.address.partition("%")[0], int(ipaddress.ip_address(entry.netmask)).bit_count())
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.netmask
        )
        # Each container adds a veth, which would bury the rest.
        if name.startswith("veth") and all(address.ip.startswith("fe80:") for address in addresses):
            continue
        folder = f"/sys/class/net/{name.partition(':')[0]}"
        mtu, speed = (system_files.text(f"{folder}/{file}") for file in ("mtu", "speed"))
        kind = _kind(name, folder)
        found.append(
            Interface(
                name,
                kind,
                addresses,
                up=system_files.text(f"{folder}/carrier") == "1" or not os.path.exists(folder),
                mtu=int(mtu) if mtu.isdecimal() else None,
                speed=(int(speed) or None) if speed.isdecimal() and kind == "cable" else None,
            )
        )
    return tuple(found)


def _kind(name: str, folder: str) -> Kind:
    if name.partition(":")[0] in ("lo", "loopback0"):
        return "loopback"
    if name.startswith("wl") or os.path.exists(f"{folder}/phy80211"):
        return "wifi"
    if _VIRTUAL.match(name):
        return "virtual"
    if _TUNNEL.match(name) or system_files.text(f"{folder}/type") == _NO_LINK_LAYER:
        return "tunnel"
    return "cable"


def parse_routes(ipv4: str, ipv6: str) -> tuple[Route, ...]:
    """Parse /proc/net/route and ipv6_route, leaving out local, link-local and multicast entries."""

    def dotted(word: str) -> str:
        return str(ipaddress.IPv4Address(int(word, 16).to_bytes(4, sys.byteorder)))

    def colons(word: str) -> str:
        return str(ipaddress.IPv6Address(int(word, 16)))

    routes = []
    for words in map(str.split, ipv4.splitlines()):
        with contextlib.suppress(ValueError, IndexError, OverflowError):
            destination = f"{dotted(words[1])}/{int(words[7], 16).bit_count()}"
            gateway = dotted(words[2]) if int(words[2], 16) else None
            routes.append(Route(destination, gateway, words[0], int(words[6])))
    for words in map(str.split, ipv6.splitlines()):
        with contextlib.suppress(ValueError, IndexError):
            if words[9] != "lo" and words[1] != "80" and not words[0].startswith(("fe80", "ff")):
                destination = f"{colons(words[0])}/{int(words[1], 16)}"
                gateway = colons(words[4]) if int(words[4], 16) else None
                routes.append(Route(destination, gateway, words[9], int(words[5], 16)))
    return tuple(routes)


def _firewall() -> Firewall | None:
    if re.search(r"^ENABLED=[\"']?yes", system_files.text("/etc/ufw/ufw.conf"), re.MULTILINE | re.IGNORECASE):
        return "ufw"
    if os.path.exists("/run/firewalld.pid"):
        return "firewalld"
    # systemd keeps such a link for each active unit.
    active = (unit for unit in _UNITS if os.path.lexists(f"/run/systemd/units/invocation:{unit}.service"))
    return _UNITS.get(next(active, ""))


@dataclass(frozen=True)
class _Peer:
    TailscaleIPs: list[str] | None = None
    CurAddr: str = ""
    Relay: str = ""
    Active: bool = False


@dataclass(frozen=True)
class _Status:
    Peer: dict[str, _Peer] | None = None


def parse_relays(status: bytes) -> dict[str, str] | None:
    """The relay for each address that is in use and has no direct path. None if `status` is unreadable."""
    try:
        peers = codec.loads(_Status, status).Peer or {}
    except codec.Malformed:
        return None
    relayed = [peer for peer in peers.values() if peer.Active and peer.Relay and not peer.CurAddr]
    return {ip: peer.Relay for peer in relayed for ip in peer.TailscaleIPs or ()}


def tailscale_relays() -> dict[str, str] | None:
    return parse_relays((output("tailscale", "status", "--json") or "").encode())
