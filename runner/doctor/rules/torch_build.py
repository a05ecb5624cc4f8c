"""Whether each node's torch suits its GPUs, its driver and the other nodes' torch."""

import re
from collections.abc import Iterator

from ...agent.model.readings import Gpu
from ...findings import Finding, Severity
from .case import Case, Subject, comparison, odd_ones, release
from .gpus import gpu_name
from .torch_fixes import NO_COMMON_BUILD, common_builds, install, install_suitable, installed_build

OLDEST_TORCH = (2, 1)
_NCCL_REFUSES_OTHER_VERSIONS = (2, 23)


def _compiled_for(node: Subject) -> list[tuple[str, tuple[int, int]]]:
    entries = re.findall(r"\b(sm|compute)_(\d{1,2})(\d)[a-z]?\b", node.torch.architectures)
    return [(kind, (int(major), int(minor))) for kind, major, minor in entries]


def supports(node: Subject, gpu: Gpu) -> bool | None:
    """Whether the node's torch has kernels for `gpu`; None where that is unknown.

    Machine code runs on later GPUs of its generation, and PTX on all later ones.
    """
    compiled, capability = _compiled_for(node), gpu.capability
    if not compiled or not capability:
        return None
    return any(made <= capability and (kind == "compute" or made[0] == capability[0]) for kind, made in compiled)


def importable(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        if error := node.torch.import_error:
            if re.search(r"undefined symbol: _?nccl", error):
                summary = "torch cannot be imported, as an older libnccl is loaded in place of its own"
                yield node.finding("nccl-library-shadowed", "error", summary, error, _unshadow(case, node))
            else:
                yield node.finding("torch-broken", "error", "torch cannot be imported", error, _renew(case, node))
        elif node.spec.container and case.spec.launcher == "torchrun" and node.torch.python and not node.torch.version:
            fix = f"{node.pip('install', 'torch')}\nOr set `python` under [nodes.{node.name}] to one in it that has."
            evidence = f"{node.spec.python} in it cannot find torch."
            yield node.finding("env-not-activated", "error", f"{node.spec.container} has no torch", evidence, fix)
        elif () < release(node.torch.version) < OLDEST_TORCH:
            summary = f"torch {node.torch.version} is older than the 2.1 that rankdeck needs"
            yield node.finding("torch-broken", "error", summary, f"Found in {node.spec.python}.", _renew(case, node))


def _renew(case: Case, node: Subject) -> str:
    if node.gpus:
        return install_suitable(case, node)
    return node.pip("install", "--force-reinstall", "torch", or_setup=True)


def unanswered(case: Case) -> Iterator[Finding]:
    """Report the facts that torch did not give. Some come from private calls, which a release may drop."""
    for node in case.nodes:
        if node.torch.unanswered:
            summary = f"torch {node.torch.version} was not fully checked against the GPUs and the other nodes"
            yield node.finding("check-skipped", "info", summary, node.torch.unanswered, "")


def _unshadow(case: Case, node: Subject) -> str:
    remove = node.pip("uninstall", "-y", "nvidia-nccl-cu11", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
    return f"Take other copies of libnccl off LD_LIBRARY_PATH and LD_PRELOAD. Or:\n{remove}\n{_renew(case, node)}"


def cpu_only(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        version = node.torch.version
        if not version or node.torch.hip:
            continue
        if not node.torch.cuda and (node.gpus or case.needs_cuda):
            unused = f"{gpu_name(node.gpus[0])} would lie idle." if node.gpus else "The node has no GPU either."
            yield node.finding(
                "cpu-only-torch",
                "error" if case.needs_cuda else "warning",
                f"torch {version} was built without CUDA",
                f"{case.needs_cuda or ''} {unused}".strip(),
                install_suitable(case, node) if node.gpus else 'Use init_process_group("gloo").',
            )
        elif case.needs_cuda and not node.spec.gpus and not node.gpus and not node.driver.error:
            fix = 'Leave the node out with --nodes, or use init_process_group("gloo") on every rank.'
            yield node.finding("more-ranks-than-gpus", "error", "it has no GPU for the job", case.needs_cuda, fix)


def _driver_is_too_old(node: Subject) -> bool:
    """Whether the driver's major version of CUDA is below the build's. Within one major version, any works."""
    return bool(node.driver.cuda and release(node.torch.cuda)[:1] > node.driver.cuda[:1])


def driver_age(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        if node.gpus and node.driver.cuda and _driver_is_too_old(node):
            offered = ".".join(map(str, node.driver.cuda))
            yield node.finding(
                "driver-too-old",
                case.gpu_fault(case.needs_cuda),
                f"the driver is too old for this torch, which needs CUDA {node.torch.cuda}",
                f"Driver {node.driver.version} offers CUDA {offered}.",
                f"Update the NVIDIA driver{' in Windows' if node.wsl else ''}, or install another build:\n"
                + install_suitable(case, node),
            )


def architectures(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        for gpu in node.gpus[: node.spec.nproc]:
            if not gpu.capability or supports(node, gpu) is not False:
                continue
            dropped = gpu.capability < min(made for _, made in _compiled_for(node))
            yield node.finding(
                "gpu-arch-dropped" if dropped else "gpu-arch-too-new",
                case.gpu_fault(case.takes_any_gpu and not _driver_is_too_old(node)),
                f"{gpu_name(gpu)} is too {'old' if dropped else 'new'} for torch {node.torch.version}",
                f"It is sm_{gpu.capability[0]}{gpu.capability[1]}; this build has {node.torch.architectures}.",
                install_suitable(case, node),
            )


def cuda_starts(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        error = node.torch.cuda_error
        if not error or not node.gpus or _driver_is_too_old(node) or any(gpu.error for gpu in node.gpus):
            continue
        summary = "CUDA does not start, although the driver lists the GPU"
        if re.search(r"Error 80[34]", error):
            yield node.finding("driver-library-mismatch", "error", summary, error, "sudo reboot")
        else:
            reload = (
                "wsl --shutdown    # in Windows" if node.wsl else "sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm"
            )
            yield node.finding("cuda-broken-after-resume", "error", summary, error, reload)


def nccl_version(node: Subject) -> str:
    return node.torch.nccl_loaded or node.torch.nccl


def nccl_library(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        built, loaded = node.torch.nccl, node.torch.nccl_loaded
        if node.gpus and loaded and release(loaded) < release(built):
            summary = f"torch was built for NCCL {built}, but loads {loaded}"
            evidence = f"It comes from {node.torch.nccl_library}."
            yield node.finding("nccl-library-shadowed", "warning", summary, evidence, _unshadow(case, node))
        elif node.gpus and " " in node.torch.nccl_packages:
            summary = "two NCCL packages are installed, and one has overwritten the other"
            evidence = node.torch.nccl_packages
            yield node.finding("nccl-library-shadowed", "warning", summary, evidence, _unshadow(case, node))


def nccl_versions(case: Case) -> Iterator[Finding]:
    """Report differing NCCL versions. The nodes that lack the build that suits all are blamed, even a majority."""
    nccl = _nccl_by_node(case)
    if not (odd := odd_ones(nccl)):
        return
    nodes, builds = [node for node in case.nodes if node.name in nccl], common_builds(case)
    if builds:
        settled = {node.name: nccl[node.name] for node in nodes if installed_build(node) == builds[node.name]}
        right = next((version for name, version in settled.items() if name not in odd_ones(settled)), None)
        odd = [name for name, version in nccl.items() if version != right]
    refused = max(map(release, nccl.values())) >= _NCCL_REFUSES_OTHER_VERSIONS
    on_nccl = len(nccl) == len(case.nodes) and not case.can_do_without_nccl
    severity: Severity = case.gpu_fault(case.takes_any_gpu) if refused and on_nccl else "warning"
    evidence = comparison({node.name: f"NCCL {nccl[node.name]}, torch {node.torch.version}" for node in nodes})
    consequence = "they must be equal" if on_nccl else "until they are equal, only Gloo works"
    for node in (node for node in nodes if node.name in odd):
        other = next(name for name in nccl if nccl[name] != nccl[node.name])
        summary = f"it has NCCL {nccl[node.name]} and {other} has {nccl[other]}; {consequence}"
        fix = install_suitable(case, node) if builds else NO_COMMON_BUILD
        yield node.finding("nccl-version-mismatch", severity, summary, evidence, fix)


def _nccl_by_node(case: Case) -> dict[str, str]:
    return {node.name: version for node in case.nodes if node.gpus and (version := nccl_version(node))}


def torch_versions(case: Case) -> Iterator[Finding]:
    torch = {node.name: node.torch.version.partition("+")[0] for node in case.nodes if node.torch.version}
    if not (odd := odd_ones(torch)) or odd_ones(_nccl_by_node(case)):
        return
    usual = next(version for name, version in torch.items() if name not in odd)
    builds = common_builds(case) if any(node.gpus for node in case.nodes) else {}
    for node in (node for node in case.nodes if node.name in torch):
        wanted = str(builds[node.name].version) if builds else usual
        if torch[node.name] == wanted:
            continue
        other = next(name for name in torch if torch[name] != torch[node.name])
        summary = f"it has torch {torch[node.name]} and {other} has {torch[other]}"
        if node.gpus:
            fix = install_suitable(case, node) if builds else NO_COMMON_BUILD
        else:
            fix = install(node, wanted, "cpu" if node.torch.version.endswith("+cpu") else None)
        yield node.finding("version-drift", "warning", summary, comparison(torch), fix)


def wsl_cumem(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        settings = (node.host.nccl_settings if node.host else {}) | node.spec.env
        affected = (2, 19) <= release(nccl_version(node))[:2] <= (2, 22)
        if node.wsl and node.gpus and affected and settings.get("NCCL_CUMEM_ENABLE") != "0":
            yield node.finding(
                "wsl-nccl-cumem",
                "warning",
                f"NCCL {nccl_version(node)} is reported to fail at start-up under WSL2",
                "The reports are of versions 2.19 to 2.22, with `Cuda failure 999`.",
                'Add NCCL_CUMEM_ENABLE = "0" to the job\'s `env`, or move to a newer torch.',
            )
