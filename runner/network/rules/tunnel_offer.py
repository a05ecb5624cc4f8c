"""When a tunnel would help, how it is offered, and what a launch says where it cannot be used."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from ...agent.model.record import Record
from ...config import Config
from ...errors import RankdeckError
from ...findings import Finding

SETTING = 'tunnel = "auto"'
EXPLANATION = (
    "rankdeck can carry the ranks' traffic through SSH, with no firewall rule and no root. The nodes then log in to "
    "each other with a key made for the run, which allows nothing but the tunnel and is removed at the end."
)
_OFFER = (
    "# Simplest, and without root: carry the ranks' traffic through SSH. Put this at the top of cluster.toml:\n"
    f"#   {SETTING}\n"
    "# Or let the nodes connect directly:\n"
)
_DOWN = "tunnel-down"
_CURED = frozenset(
    {
        "antivirus-firewall",
        "docker-bridge-network",
        "ephemeral-ports-blocked",
        "hyperv-firewall",
        "ip-family-mismatch",
        "no-common-network",
        "rendezvous-port-blocked",
        "wifi-client-isolation",
        "wsl-nat",
    }
)


def is_cured(finding: Finding) -> bool:
    """Whether the finding is an error of the direct network that a tunnel would avoid."""
    return finding.severity == "error" and finding.id in _CURED


def offered(config: Config, findings: Iterable[Finding]) -> list[Finding]:
    """`findings`, with the tunnel as the first fix of each that it cures, unless cluster.toml has decided already."""
    if config.tunnel is not None:
        return list(findings)
    return [dataclasses.replace(found, fix=_OFFER + found.fix) if is_cured(found) else found for found in findings]


def offers_tunnel(findings: Iterable[Finding]) -> bool:
    """Whether the user should be asked about the tunnel."""
    return any(found.fix.startswith(_OFFER) for found in findings)


def no_mpirun() -> Finding:
    return Finding(
        "tunnel-mpirun",
        "error",
        None,
        "This job needs the SSH tunnel, which cannot carry mpirun.",
        "Open MPI chooses its own interfaces and listens on all of them.",
        'Use launcher = "torchrun" or "env". Or set tunnel = "never", and `rankdeck doctor` says what to open.',
    )


def tunnel_not_up(job: str, unheard: Mapping[str, Collection[str]], records: Iterable[Record]) -> RankdeckError:
    """`unheard` gives, for each node, the peers whose heartbeats have not reached it."""
    lines = [f"{node} hears nothing from {', '.join(sorted(peers))}" for node, peers in unheard.items() if peers]
    lines += [f"{record.node} -> {each.detail}" for record in records for each in record.notices if each.id == _DOWN]
    summary, fix = "the tunnel did not come up between all nodes", "`rankdeck net` tests each login."
    finding = Finding(_DOWN, "error", None, summary, "\n".join(lines[-12:]), fix)
    return RankdeckError(f"{job} was not launched.", "--force cannot skip this: the run would hang.", [finding])
