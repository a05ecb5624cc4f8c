"""Asks Tailscale which peers it reaches only through a relay."""

from dataclasses import dataclass

from ..base import codec
from ..machine.system_files import output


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


def relays() -> dict[str, str] | None:
    return parse_relays((output("tailscale", "status", "--json") or "").encode())
