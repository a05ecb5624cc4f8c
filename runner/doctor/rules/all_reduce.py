"""Whether the trial all-reduce can run, and what its failure means."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...findings import Finding
from .case import Case

_BREAK_INTERFACES = ("ifname-not-found", "hostname-loopback", "wrong-interface")


@dataclass(frozen=True)
class TrialFailure:
    """`node` is None where the trial hung, and no one rank is to blame."""

    node: str | None
    evidence: str


def obstacle(case: Case, findings: Sequence[Finding]) -> str | None:
    """Why no trial can run, on any backend."""
    if without := [node.name for node in case.nodes if not node.torch.version]:
        return f"There is no working torch on {', '.join(without)}."
    if any(found.id in _BREAK_INTERFACES and found.severity == "error" for found in findings):
        return "The network settings have an error, so it would only hang."
    return None


def nccl_obstacle(case: Case, findings: Sequence[Finding], busy: bool) -> str | None:
    """Why NCCL cannot be tried, although every node has a GPU."""
    if busy or any(found.id == "orphan-holds-gpu" for found in findings):
        return "The GPUs are in use, and a trial would take some of their memory."
    if without := [node.name for node in case.nodes if not (node.torch.nccl or node.torch.hip)]:
        return f"torch has no NCCL on {', '.join(without)}."
    if any(found.id == "nccl-version-mismatch" for found in findings):
        return "The nodes' NCCL versions differ."
    if crowded := [node.name for node in case.nodes if node.spec.nproc > len(node.gpus)]:
        return f"There are more ranks than GPUs on {', '.join(crowded)}."
    return None


def gloo_failed(failure: TrialFailure) -> Finding:
    fix = "`rankdeck net` tests each link again. `rankdeck explain` names the cause of an error such as this."
    summary = "a trial all-reduce on Gloo failed"
    return Finding("all-reduce-failed", "error", failure.node, summary, failure.evidence, fix)


def nccl_failed(case: Case, failure: TrialFailure, gloo_works: bool) -> Finding:
    summary = f"a trial all-reduce on NCCL failed; {'Gloo works' if gloo_works else 'Gloo fails too'}"
    cause, node, setting = "all-reduce-failed", failure.node, 'NCCL_DEBUG = "INFO"'
    in_wsl = [each.name for each in case.nodes if each.wsl]
    behind_iommu = [each.name for each, host in case.hosts() if host.nvidia.iommu and each.spec.nproc > 1]
    if gloo_works and in_wsl and "999" in failure.evidence.split():
        cause, node, setting = ("wsl-nccl-cumem", node if node in in_wsl else in_wsl[0], 'NCCL_CUMEM_ENABLE = "0"')
    elif gloo_works and behind_iommu and failure.node is None:
        cause, node, setting = "p2p-broken", behind_iommu[0], 'NCCL_P2P_DISABLE = "1"'
    fix = f"Add {setting} to the job's `env`, and run `rankdeck doctor` again."
    if gloo_works:
        fix += '\nOr train on Gloo: init_process_group("gloo").'
    return Finding(cause, "error", node, summary, failure.evidence, fix)
