"""The commands that open a firewall to the peers, for training's ports only. Prose is written as comments."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...agent.base.ports import FIRST_PORT
from ...agent.network.facts import NetworkFacts
from ...nodes.wsl_steps import hyperv_rule

_USUAL_EPHEMERAL = (32768, 60999)
_RENDEZVOUS = (FIRST_PORT, FIRST_PORT + 199)
_MIRRORED_WSL_PORTS = 4096
_UNPRIVILEGED = (1024, 65535)
Range = tuple[int, int]


def training_ports(nodes: Sequence[NetworkFacts], port: int | None) -> tuple[Range, ...]:
    """The rendezvous ports and the ephemeral ranges of `nodes`, in order and without overlaps."""
    ranges = [_RENDEZVOUS, *map(_ephemeral_ports, nodes)]
    ranges += [(port, port)] if port else []
    merged: list[Range] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def _ephemeral_ports(facts: NetworkFacts) -> Range:
    """Where the node's random ports can lie. Mirrored WSL2 gets a block of them, and another one at each start."""
    low, high = facts.ephemeral or _USUAL_EPHEMERAL
    return _UNPRIVILEGED if high - low + 1 == _MIRRORED_WSL_PORTS else (low, high)


@dataclass(frozen=True)
class Opening:
    """TCP on `ports`, from `peers` or, if `outbound`, to them."""

    peers: tuple[str, ...]
    ports: tuple[Range, ...]
    outbound: bool = False

    def spans(self, dash: str) -> list[str]:
        return [str(low) if low == high else f"{low}{dash}{high}" for low, high in self.ports]

    def families(self) -> dict[int, list[str]]:
        groups = {4: [ip for ip in self.peers if ":" not in ip], 6: [ip for ip in self.peers if ":" in ip]}
        return {family: group for family, group in groups.items() if group}


def linux_commands(facts: NetworkFacts, opening: Opening) -> str:
    if facts.firewall:
        writer = {"ufw": _ufw, "firewalld": _firewalld, "nftables": _nftables, "iptables": _iptables}[facts.firewall]
        return "\n".join(writer(opening))
    if not facts.has_nft:
        return "\n".join(_iptables(opening))
    legacy = [f"#   {command}" for command in _iptables(opening) if command.startswith("sudo")]
    return "\n".join([*_nftables(opening), "# If the rules are in iptables-legacy, use this instead:", *legacy])


def _ufw(opening: Opening) -> list[str]:
    # `prepend`, because a plain `ufw allow` lands behind any deny rule.
    ports = ",".join(opening.spans(":"))
    ways = [f"out proto tcp to {ip}" if opening.outbound else f"proto tcp from {ip} to any" for ip in opening.peers]
    return [f"sudo ufw prepend allow {way} port {ports}" for way in ways]


def _firewalld(opening: Opening) -> list[str]:
    if opening.outbound:
        # Zones filter only what comes in.
        return _nftables(opening)
    rules = [
        f"rule priority=-100 family=ipv{family} source address={ip} port port={span} protocol=tcp accept"
        for family, group in opening.families().items()
        for ip in group
        for span in opening.spans("-")
    ]
    return [
        *(f"sudo firewall-cmd --permanent --add-rich-rule='{rule}'" for rule in rules),
        "sudo firewall-cmd --reload",
        "# Add --zone=ZONE if firewall-cmd --get-active-zones shows the interface outside the default zone.",
    ]


def _nftables(opening: Opening) -> list[str]:
    """Put the rule first in every chain that filters this direction, as an accept ends only its own chain."""
    hook, side = ("output", "daddr") if opening.outbound else ("input", "saddr")
    commands = []
    for family, group in opening.families().items():
        ip = "ip" if family == 4 else "ip6"
        rule = f"{ip} {side} {{ {', '.join(group)} }} tcp dport {{ {', '.join(opening.spans('-'))} }} accept"
        program = (
            '$1 == "table" { f = $2; t = $3 } $1 == "chain" { c = $2 } '
            f'/type filter hook {hook} / && (f == "inet" || f == "{ip}") {{ print "insert rule", f, t, c, "{rule}" }}'
        )
        commands.append(f"sudo nft list chains | awk '{program}' | sudo nft -f -")
    return [*commands, f"# To outlast a reboot, put that rule first in the {hook} chain of /etc/nftables.conf."]


def _iptables(opening: Opening) -> list[str]:
    chain, side = ("OUTPUT", "-d") if opening.outbound else ("INPUT", "-s")
    commands = [
        f"sudo {'iptables' if family == 4 else 'ip6tables'} -I {chain} -p tcp {side} {','.join(group)} "
        f"-m multiport --dports {','.join(opening.spans(':'))} -j ACCEPT"
        for family, group in opening.families().items()
    ]
    return [*commands, "# To outlast a reboot, save the rules, as with sudo netfilter-persistent save."]


def windows_commands(opening: Opening) -> str:
    """Open both firewalls that WSL's traffic passes: the Hyper-V one, and Windows' own."""
    peers, ports = (",".join(f"'{ip}'" for ip in opening.peers), ",".join(f"'{span}'" for span in opening.spans("-")))
    return (
        f"{hyperv_rule(opening.peers)}\n"
        "New-NetFirewallRule -DisplayName rankdeck -Direction Inbound -Action Allow -Protocol TCP "
        f"-RemoteAddress {peers} -LocalPort {ports}"
    )
