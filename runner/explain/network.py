"""The candidates behind failed connections and waits. The address says more than the errno does."""

import re
from ipaddress import IPv4Address, IPv4Network

from .notes import Clue, Notes

_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_DIALLED = re.compile(rf"(?:connectto|connecttimeout\[|remote=\[|connect\[)(?:::ffff:)?({_IPV4}|::1\b|fe80:)")
_LOCAL_PEER = re.compile(r"(?:peer|error)\[(?:127\.|::1\])")
_INTERFACE = re.compile(rf"([\w.-]+):({_IPV4})<")
_VIRTUAL = re.compile(r"br-|docker|virbr|veth|cni|flannel|lxc|lxd|vmnet|vbox|tun|tap|wg|zt|tailscale")
_PHYSICAL = re.compile(r"en|wl|bond|ib")
_PRIVATE_172 = IPv4Network("172.16.0.0/12")
_DOCKER = IPv4Network("172.17.0.0/24")
_TAILSCALE = IPv4Network("100.64.0.0/10")
_LIBVIRT = IPv4Address("192.168.122.1")
_WINDOWS_FIREWALLS = ["hyperv-firewall", "antivirus-firewall"]
_TIMEOUT = re.compile(r"(?:timeout\(ms\)=|timedoutwaiting)(\d{1,12})")
_SHORT_TIMEOUT_MS = 60_000
_FIRST_COLLECTIVES = 3
"""DDP's constructor runs about so many; a timeout among them means that no tensor ever got across."""


def _address(text: str) -> IPv4Address | None:
    try:
        return IPv4Address(text)
    except ValueError:
        return None


def _subnet(address: IPv4Address) -> int:
    return int(address) >> 8


def _interfaces(line: str) -> dict[str, IPv4Address]:
    """The devices in one of NCCL's "Using" lines."""
    return {name: address for name, text in _INTERFACE.findall(line) if (address := _address(text))}


def _all_interfaces(notes: Notes) -> list[tuple[str, IPv4Address]]:
    return [entry for line in notes.facts.get("interfaces", ()) for entry in _interfaces(line).items()]


def _two_in_one_subnet(notes: Notes) -> list[str]:
    for line in notes.facts.get("interfaces", ()):
        subnets = [_subnet(address) for address in _interfaces(line).values()]
        if len(set(subnets)) < len(subnets):
            return ["two-nics-same-subnet"]
    return []


def _on_wsl(notes: Notes, *causes: str) -> list[str]:
    return list(causes) if "wsl" in notes.facts else []


def dial(clue: Clue, notes: Notes) -> list[str]:
    """A rank could not connect to another rank's own port."""
    texts = [clue.text, *(other.text for other in notes.named(clue.name))]
    match = next(filter(None, map(_DIALLED.search, texts)), None)
    is_gloo = bool(re.search(r"gloo|pair\.cc|remote=\[|connect\[", clue.text))
    if not match:
        if re.search("(?:closed|reset)bypeer|ss_family|waittimeout|sockettimeout", clue.text):
            return []
        causes = ["ephemeral-ports-blocked", "wrong-interface", "docker-bridge-network", "wsl-nat"]
        return ["hostname-loopback", *causes] if is_gloo else causes
    address = _address(match[1])
    if match[1] == "::1" or (address and address.is_loopback):
        return ["hostname-loopback" if is_gloo else "wrong-interface"]
    if address is None or address.is_link_local or address == _LIBVIRT:
        return ["wrong-interface"]
    unreachable = ["wifi-client-isolation"] if "noroutetohost" in clue.text else []
    return _by_address(address, notes) or [
        "ephemeral-ports-blocked",
        *_on_wsl(notes, *_WINDOWS_FIREWALLS, "wsl-nat"),
        *_two_in_one_subnet(notes),
        "wrong-interface",
        *_WINDOWS_FIREWALLS,
        *unreachable,
    ]


def _by_address(address: IPv4Address, notes: Notes) -> list[str]:
    """The causes that the dialled address points to; none if it looks like the peer's real one."""
    neighbours = [name for name, own in _all_interfaces(notes) if _subnet(own) == _subnet(address)]
    if any(_VIRTUAL.match(name) for name in neighbours):
        return ["wrong-interface", *(["ephemeral-ports-blocked"] if address in _TAILSCALE else [])]
    if address in _TAILSCALE:
        return ["wrong-interface", "ephemeral-ports-blocked"]
    if address not in _PRIVATE_172:
        return []
    # Docker and WSL2 take their addresses from this range, but so do many LANs.
    if address in _DOCKER:
        return ["docker-bridge-network"]
    masters = [own for text in notes.facts.get("master", ()) if (own := _address(re.findall(_IPV4, text)[0]))]
    is_on_the_lan = "real-interface" in notes.facts or _subnet(address) in map(_subnet, masters)
    if "container" not in notes.facts and (is_on_the_lan or any(map(_PHYSICAL.match, neighbours))):
        return []
    is_docker_like = address.packed[2] == 0 and address.packed[1] > 16
    if is_docker_like and address.packed[3] == 1:
        return ["wrong-interface", "docker-bridge-network"]
    if "container" in notes.facts or is_docker_like:
        return ["docker-bridge-network", "wrong-interface", "wsl-nat", "ephemeral-ports-blocked"]
    if "wsl" in notes.facts:
        return ["wsl-nat", "ephemeral-ports-blocked", "wrong-interface", "docker-bridge-network"]
    known = [*masters, *(own for _, own in _all_interfaces(notes))]
    if known and not any(own in _PRIVATE_172 for own in known):
        return ["wrong-interface", "wsl-nat", "docker-bridge-network", "ephemeral-ports-blocked"]
    return [] if neighbours else ["ephemeral-ports-blocked", "wrong-interface", "wsl-nat", "docker-bridge-network"]


def store_dial(clue: Clue, notes: Notes) -> list[str]:
    """A node could not connect to the rendezvous port."""
    text = "".join(other.text for other in notes.named(clue.name))
    target = re.search(r"(?:connectto|addressof)\(([^,()]+),\d+\)", text)
    host = target[1] if target else ""
    address = _address(host)
    c10d = ["c10d-host-not-recognised"] if "c10d" in notes.facts or "static" not in notes.facts else []
    if any(f"({host}," in other.text for other in notes.named("peer-hostname-unresolvable")):
        return ["peer-hostname-unresolvable"]
    if clue.steps_before:
        return ["rendezvous-host-died", "rendezvous-port-blocked"]
    if host in ("localhost", "::1") or (address and address.is_loopback):
        return ["master-addr-wrong", "node-never-joined"]
    if any("clientsjoined" in other.text for other in notes.named("join-timeout")):
        likely = [*_on_wsl(notes, "hyperv-firewall", "wsl-nat"), "rendezvous-port-blocked"]
        c10d = []
    elif "noroutetohost" in text or "networkisunreachable" in text:
        return ["master-addr-wrong", "rendezvous-port-blocked", "wifi-client-isolation", "wsl-nat"]
    elif address and address in _DOCKER:
        likely = ["master-addr-wrong"]
    elif address and address in _PRIVATE_172 and "wsl" in notes.facts:
        likely = ["wsl-nat"]
    elif "c10d" in notes.facts and "errno:110" not in text:
        likely = c10d
    elif "connectionrefused" in text:
        likely = ["master-addr-wrong", "node-never-joined"]
    else:
        likely = []
    usual = ["rendezvous-port-blocked", "master-addr-wrong", *c10d]
    return [*likely, *usual, "wsl-nat", *_WINDOWS_FIREWALLS, "wifi-client-isolation"]


def join_timeout(clue: Clue, notes: Notes) -> list[str]:
    if "rendezvoustimeouterror" not in clue.text:
        return ["node-never-joined", "rendezvous-port-blocked", "master-addr-wrong"]
    waiting = {other.log for other in notes.named(clue.name)}
    # The store goes with the first node to give up, so the others mostly fail on that.
    waiting |= {other.log for other in notes.named("store-lost") if "join_op" in other.frames}
    if "random-id" in notes.facts or len(waiting) > 1:
        return ["rdzv-id-mismatch", "node-never-joined"]
    return ["node-never-joined", "rdzv-id-mismatch"]


def store_timeout(clue: Clue, notes: Notes) -> list[str]:
    """The store was reached, but a key that another rank should set never came."""
    seen = "".join(other.frames + other.text for other in notes.named(clue.name))
    if notes.trained or re.search("nccluniqueid|exit_barrier|inbarrier", seen):
        return ["slow-rank-timeout", "node-never-joined"]
    if "init_process_group" in seen:
        return ["node-never-joined", "slow-rank-timeout"]
    return ["node-never-joined", "rendezvous-port-blocked", "master-addr-wrong"]


def collective_timeout(clue: Clue, notes: Notes) -> list[str]:
    clues = notes.named(clue.name)
    seen = "".join(other.frames + other.text for other in clues)
    calls = set(re.findall(r"seqnum=(\d+),optype=(\w+),(?:numelin=(\d+))?", seen))
    numbers = {int(number[:12]) for number, _, _ in calls}
    doing = {log.doing for log in notes.logs}
    likely = []
    if (limit := _TIMEOUT.search(seen)) and int(limit[1]) < _SHORT_TIMEOUT_MS:
        causes = ["timeout-too-short", "slow-rank-timeout"]
        # A monitored barrier is given a short timeout on purpose, to name the rank that is late.
        return causes[::-1] if "monitoredbarrier" in seen else causes
    if len(calls) > len(numbers):
        likely.append("collective-mismatch")
    if "preparing" in doing or re.search(r"barrier", seen):
        likely.append("slow-rank-timeout")
    if not notes.trained and (min(numbers) <= _FIRST_COLLECTIVES if numbers else not likely):
        transport = ["mtu-blackhole", "ephemeral-ports-blocked", *_two_in_one_subnet(notes)]
        if not numbers:
            return ["slow-rank-timeout", *transport, "uneven-inputs", "collective-mismatch", "slow-link"]
        # The network is blamed first only where the logs show that there is one.
        if notes.several_machines and "local-peers" not in notes.facts:
            transport.insert(1, "p2p-broken")
        elif notes.one_machine or "local-peers" in notes.facts or len(clue.log.ranks) > 1:
            transport[:0] = ["p2p-broken", "slow-rank-timeout"]
        else:
            transport[:0] = ["slow-rank-timeout", "p2p-broken"]
        return [*likely, *transport, "slow-rank-timeout", "collective-mismatch"]
    if "finished" in doing:
        likely.append("uneven-inputs")
    relayed = any(address in _TAILSCALE for _, address in _all_interfaces(notes))
    return [
        *likely,
        *("slow-rank-timeout", "uneven-inputs", "collective-mismatch", "machine-suspended"),
        *_on_wsl(notes, "wsl-idle-shutdown"),
        *(["tailscale-relay", "slow-link"] if relayed else []),
    ]


def store_lost(clue: Clue, notes: Notes) -> list[str]:
    """torchrun's connection to the c10d store failed."""
    if notes.trained:
        return ["rendezvous-host-died", "machine-suspended", "wsl-idle-shutdown"]
    if notes.named("peer-gone") or any("heartbeat" in other.text for other in notes.named(clue.name)):
        return [*_on_wsl(notes, "wsl-nat"), "rendezvous-host-died", "wsl-nat", "wsl-idle-shutdown"]
    return ["c10d-host-not-recognised", "master-addr-wrong", "rendezvous-port-blocked", "wsl-nat"]


def peer_gone(clue: Clue, notes: Notes) -> list[str]:
    """A peer closed its connection. If it finished while this rank was in a backward pass, it had fewer batches."""
    clues = notes.named(clue.name)
    troubled = {other.log for other in clues}
    in_backward = any("backward" in other.frames for other in clues)
    finished = any(log.doing == "finished" and log not in troubled for log in notes.logs)
    # A peer on loopback has the same torchrun, which would list it had it failed.
    left_well = "no-other-failure" in notes.facts and any(_LOCAL_PEER.search(other.text) for other in clues)
    if in_backward and (finished or left_well):
        return ["uneven-inputs", "peer-lost"]
    return [
        "peer-lost",
        *(["uneven-inputs"] if in_backward else []),
        *(["rendezvous-host-died"] if any("tcpstore" in other.text for other in clues) else []),
        *_on_wsl(notes, "wsl-idle-shutdown"),
    ]
