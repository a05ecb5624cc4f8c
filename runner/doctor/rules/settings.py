"""Settings in cluster.toml, and on the nodes, that work against the job."""

from collections.abc import Iterator, Mapping

from ...agent.spec import is_quorum
from ..finding import Finding, Severity
from .case import Case, Subject, comparison, odd_ones

# Ranks that disagree on these frame their messages differently. Others, such as NCCL_DEBUG, may differ.
_SHARED_NCCL_SETTINGS = (
    "ALGO PROTO BUFFSIZE NTHREADS MIN_NCHANNELS MAX_NCHANNELS MIN_CTAS MAX_CTAS NET SOCKET_NTHREADS "
    "NSOCKS_PERTHREAD P2P_NET_CHUNKSIZE"
)
_PRIVATE_BRIDGES = ("docker", "br-", "virbr", "podman")


def interface_names(case: Case) -> Iterator[Finding]:
    """rankdeck names each node's interface itself, but an `env` in cluster.toml wins over that."""
    apart = len({node.state.machine.identity for node in case.nodes if node.state.machine}) > 1
    for node, host in case.hosts():
        usable = {name: addresses for name, addresses in host.interfaces.items() if addresses}
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if value := node.spec.env.get(variable):
                in_use = case.needs_cuda if variable.startswith("NCCL") else _uses_gloo(case, node)
                yield from _interface_name(
                    node, variable, value, usable, apart, "error" if in_use else "warning"
                )


def _uses_gloo(case: Case, node: Subject) -> bool:
    return not node.gpus or case.built_in or ("gloo" in case.traits and "cuda" not in case.traits)


def _interface_name(
    node: Subject,
    variable: str,
    value: str,
    usable: Mapping[str, tuple[str, ...]],
    apart: bool,
    severity: Severity,
) -> Iterator[Finding]:
    if variable.startswith("NCCL"):
        chosen = [name for name in usable if _nccl_accepts(value, name)]
    else:
        chosen = value.split(",") if usable.keys() >= set(value.split(",")) else []
    listing = ", ".join(f"{name} ({addresses[0]})" for name, addresses in usable.items())
    evidence = f"`env` sets {variable}={value}. The node has {listing}."
    fix = f"Remove {variable} from `env` in cluster.toml; rankdeck sets it for each node."
    if not chosen:
        yield node.finding("ifname-not-found", severity, f"{variable} names no interface here", evidence, fix)
    elif apart and chosen == ["lo"]:
        summary = f"{variable} keeps the ranks on loopback, where no other machine reaches them"
        yield node.finding("hostname-loopback", severity, summary, evidence, fix)
    elif apart and node.spec.interface and node.spec.interface not in chosen:
        summary = f"{variable} leaves out {node.spec.interface}, on which the other nodes were reached"
        hopeless = all(name.startswith(_PRIVATE_BRIDGES) for name in chosen)
        yield node.finding("wrong-interface", severity if hopeless else "warning", summary, evidence, fix)


def _nccl_accepts(pattern: str, interface: str) -> bool:
    """Names are prefixes; `=` before the list makes them exact, and `^` before that turns it round."""
    names = pattern.removeprefix("^")
    wanted = tuple(filter(None, names.removeprefix("=").split(",")))
    listed = interface in wanted if names.startswith("=") else interface.startswith(wanted)
    return listed != pattern.startswith("^")


def nccl_settings(case: Case) -> Iterator[Finding]:
    settings = {node.name: host.nccl_settings | node.spec.env for node, host in case.hosts()}
    for variable in (f"NCCL_{name}" for name in _SHARED_NCCL_SETTINGS.split()):
        values = {name: own.get(variable, "not set") for name, own in settings.items()}
        for name in odd_ones(values):
            summary = f"{variable} differs from the other nodes'"
            fix = f"Set {variable} in the job's `env`, or remove it from the node's `env`, nccl.conf and rc files."
            yield Finding("nccl-settings-differ", "warning", name, summary, comparison(values), fix)


def quorum(case: Case) -> Iterator[Finding]:
    names, least = case.spec.names, case.spec.min_nodes
    if least >= len(names) or is_quorum(names[-least:], names):
        return
    if len(names) == 2:
        summary = f"only {names[0]} can go on alone; if it is lost, {names[1]} stops"
    else:
        half = f", or {len(names) // 2} with {names[0]} among them" * (len(names) % 2 == 0)
        summary = f"min_nodes is {least}, but going on takes {len(names) // 2 + 1} of the nodes{half}"
    evidence = "A smaller group cannot tell a dead node from a cut cable, and the job must never train twice."
    fix = "List the steadiest node first. `rankdeck restart` can go on with fewer once the run has ended."
    yield Finding("no-quorum", "info", None, summary, evidence, fix)
