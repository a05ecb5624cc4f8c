"""Pure rules: a `Case` in, findings out. An error is something that makes the job fail for certain."""

from collections.abc import Callable, Iterable

from ...findings import Finding, by_urgency
from . import gpus, job, machine, settings, torch_build
from .case import Case

Rule = Callable[[Case], Iterable[Finding]]

QUICK: tuple[Rule, ...] = (
    job.entry_point,
    job.programs,
    job.checkpoints,
    job.inputs,
    job.script_choices,
    settings.interface_names,
    settings.nccl_settings,
    settings.quorum,
    gpus.drivers,
    gpus.lost_gpus,
    gpus.leftovers,
    gpus.spilling,
    gpus.ranks,
    gpus.mixed_devices,
    gpus.bf16,
    machine.disk,
    machine.shared_memory,
    machine.memory,
    machine.file_limit,
    machine.logout,
    machine.sleep,
    machine.clock,
)
"""Those that need only the nodes' snapshots and one `HostFacts` from each."""

TORCH: tuple[Rule, ...] = (
    torch_build.importable,
    torch_build.unanswered,
    torch_build.cpu_only,
    torch_build.driver_age,
    torch_build.architectures,
    torch_build.cuda_starts,
    torch_build.nccl_library,
    torch_build.nccl_versions,
    torch_build.torch_versions,
    torch_build.wsl_cumem,
    gpus.model_fits,
)
"""Those that need the facts of an imported torch."""


def judge(case: Case, rules: Iterable[Rule]) -> list[Finding]:
    return by_urgency(finding for rule in rules for finding in rule(case))


def skipped(node: str | None, summary: str, reason: str, fix: str = "") -> Finding:
    """The finding for a check that could not run, so that it is not taken for one that passed."""
    return Finding("check-skipped", "info", node, summary, reason, fix)
