"""Settings in cluster.toml, and on the nodes, that work against the job."""

from collections.abc import Iterator, Mapping

from ...agent.model.spec import is_quorum
from ...agent.model.tunnel_plan import INTERFACE
from ...findings import Finding
from .case import Case, Subject, comparison, odd_ones

# Ranks that disagree on these frame their messages differently. Others, such as NCCL_DEBUG, may differ.
_SHARED_NCCL_SETTINGS = (
    "ALGO PROTO BUFFSIZE NTHREADS MIN_NCHANNELS MAX_NCHANNELS MIN_CTAS MAX_CTAS NET SOCKET_NTHREADS "
    "NSOCKS_PERTHREAD P2P_NET_CHUNKSIZE"
)
_PRIVATE_BRIDGES = ("docker", "br-", "virbr", "podman")


def interface_names(case: Case) -> Iterator[Finding]:
    """Check the interface names that an `env` in cluster.toml sets, as they win over rankdeck's own.

    In a tunnel they do not.
    """
    for node, host in case.hosts():
        if node.spec.interface == INTERFACE:
            continue
        usable = {name: addresses for name, addresses in host.interfaces.items() if addresses}
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if node.spec.env.get(variable):
                yield from _interface_name(case, node, variable, usable)


def _interface_name(
    case: Case, node: Subject, variable: str, usable: Mapping[str, tuple[str, ...]]
) -> Iterator[Finding]:
    value = node.spec.env[variable]
    if variable.startswith("NCCL"):
        chosen = [name for name in usable if _nccl_accepts(value, name)]
        in_use = cut_off = bool(case.needs_cuda)
    else:
        chosen = value.split(",") if usable.keys() >= set(value.split(",")) else []
        in_use = not node.gpus or case.built_in or ("gloo" in case.traits and "cuda" not in case.traits)
        # Of two Gloo ranks only one dials, so a single node may get by with an address that no one reaches.
        cut_off = in_use and sum(other.spec.env.get(variable) == value for other in case.nodes) > 1

    def finding(cause: str, fatal: bool, summary: str) -> Finding:
        listing = ", ".join(f"{name} ({addresses[0]})" for name, addresses in usable.items())
        evidence = f"`env` sets {variable}={value}. The node has {listing}."
        fix = f"Remove {variable} from `env` in cluster.toml; rankdeck sets it for each node."
        return node.finding(cause, "error" if fatal else "warning", f"{variable} {summary}", evidence, fix)

    if not chosen:
        yield finding("ifname-not-found", in_use, "names no interface here")
    elif case.spans_machines and chosen == ["lo"]:
        yield finding("hostname-loopback", cut_off, "keeps the ranks on loopback, which no other machine reaches")
    elif case.spans_machines and node.spec.interface and node.spec.interface not in chosen:
        private = all(name.startswith(_PRIVATE_BRIDGES) for name in chosen)
        summary = f"leaves out {node.spec.interface}, on which the other nodes were reached"
        yield finding("wrong-interface", cut_off and private, summary)


def _nccl_accepts(pattern: str, interface: str) -> bool:
    """Whether NCCL_SOCKET_IFNAME matches. Names are prefixes, or exact after `=`; a leading `^` negates."""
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
        half = f", or {len(names) // 2} with {names[0]} among them" if len(names) % 2 == 0 else ""
        summary = f"min_nodes is {least}, but going on takes {len(names) // 2 + 1} of the nodes{half}"
    evidence = "A smaller group cannot tell a dead node from a cut cable, and the job must never train twice."
    fix = "List the steadiest node first. `rankdeck restart` can go on with fewer once the run has ended."
    yield Finding("no-quorum", "info", None, summary, evidence, fix)
