"""Whether each node's torch suits its GPUs, its driver and the other nodes' torch."""

import re
from collections.abc import Iterator

from ...agent.readings import Gpu
from ...findings import Finding, Severity
from .case import Case, Subject, comparison, odd_ones, release
from .gpus import gpu_name

OLDEST_TORCH = (2, 1)
_NCCL_REFUSES_OTHER_VERSIONS = (2, 23)


def _install(node: Subject, requirement: str = "torch", build: str | None = None) -> str:
    index = ("--index-url", f"https://download.pytorch.org/whl/{build}") if build else ()
    return node.pip("install", "--force-reinstall", requirement, *index)


def _build_for(node: Subject) -> str:
    """The CUDA build of torch that has code for the node's GPUs and that its driver runs."""
    capabilities = [gpu.capability for gpu in node.gpus if gpu.capability]
    driver = node.driver.cuda or (12, 0)
    if driver < (12, 0):
        return "cu118"
    if max(capabilities, default=(0, 0)) < (10, 0):
        return "cu126"
    return "cu130" if driver >= (13, 0) else "cu128"


def _compiled_for(node: Subject) -> list[tuple[str, tuple[int, int]]]:
    entries = re.findall(r"\b(sm|compute)_(\d{1,2})(\d)[a-z]?\b", node.torch.get("architectures", ""))
    return [(kind, (int(major), int(minor))) for kind, major, minor in entries]


def supports(node: Subject, gpu: Gpu) -> bool | None:
    """Machine code runs on later GPUs of its generation, and PTX on all later ones. None is unknown."""
    compiled, capability = _compiled_for(node), gpu.capability
    if not compiled or not capability:
        return None
    return any(made <= capability and (kind == "compute" or made[0] == capability[0]) for kind, made in compiled)


def importable(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        renew = node.pip("install", "--force-reinstall", "torch", or_setup=True)
        if error := node.torch.get("import_error"):
            if re.search(r"undefined symbol: _?nccl", error):
                summary = "torch cannot be imported, as an older libnccl is loaded in place of its own"
                yield node.finding("nccl-library-shadowed", "error", summary, error, _unshadow(node))
            else:
                yield node.finding("torch-broken", "error", "torch cannot be imported", error, renew)
        elif node.spec.container and case.spec.launcher == "torchrun" and set(node.torch) == {"python"}:
            fix = f"{node.pip('install', 'torch')}\nOr set `python` under [nodes.{node.name}] to one in it that has."
            evidence = f"{node.spec.python} in it cannot find torch."
            yield node.finding("env-not-activated", "error", f"{node.spec.container} has no torch", evidence, fix)
        elif () < release(node.torch.get("torch")) < OLDEST_TORCH:
            summary = f"torch {node.torch['torch']} is older than the 2.1 that rankdeck needs"
            yield node.finding("torch-broken", "error", summary, f"Found in {node.spec.python}.", renew)


def _unshadow(node: Subject) -> str:
    remove = node.pip("uninstall", "-y", "nvidia-nccl-cu11", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
    return f"Take other copies of libnccl off LD_LIBRARY_PATH and LD_PRELOAD. Or:\n{remove}\n{_install(node)}"


def cpu_only(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        version = node.torch.get("torch")
        if not version or "hip" in node.torch:
            continue
        if "cuda" not in node.torch and (node.gpus or case.needs_cuda):
            unused = f"{gpu_name(node.gpus[0])} would lie idle." if node.gpus else "The node has no GPU either."
            yield node.finding(
                "cpu-only-torch",
                "error" if case.needs_cuda else "warning",
                f"torch {version} was built without CUDA",
                f"{case.needs_cuda or ''} {unused}".strip(),
                _install(node, build=_build_for(node)) if node.gpus else 'Use init_process_group("gloo").',
            )
        elif case.needs_cuda and not node.spec.gpus and not node.gpus and not node.driver.error:
            fix = 'Leave the node out with --nodes, or use init_process_group("gloo") on every rank.'
            yield node.finding("more-ranks-than-gpus", "error", "it has no GPU for the job", case.needs_cuda, fix)


def _driver_is_too_old(node: Subject) -> bool:
    """Within one major version of CUDA, an older driver runs a newer build."""
    return bool(node.driver.cuda and release(node.torch.get("cuda"))[:1] > node.driver.cuda[:1])


def driver_age(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        if node.gpus and node.driver.cuda and _driver_is_too_old(node):
            offered = ".".join(map(str, node.driver.cuda))
            yield node.finding(
                "driver-too-old",
                case.gpu_fault(case.needs_cuda),
                f"the driver is too old for this torch, which needs CUDA {node.torch['cuda']}",
                f"Driver {node.driver.version} offers CUDA {offered}.",
                f"Update the NVIDIA driver{' in Windows' * node.wsl}, or install an older build:\n"
                + _install(node, build=_build_for(node)),
            )


def architectures(case: Case) -> Iterator[Finding]:
    capabilities = [gpu.capability for node in case.nodes for gpu in node.gpus if gpu.capability]
    no_common_build = capabilities and min(capabilities) < (7, 5) and max(capabilities) >= (10, 0)
    for node in case.nodes:
        for gpu in node.gpus[: node.spec.nproc]:
            if not gpu.capability or supports(node, gpu) is not False:
                continue
            dropped = gpu.capability < min(made for _, made in _compiled_for(node))
            fix = _install(node, build=_build_for(node))
            if no_common_build:
                fix += "\nNo recent build serves all these GPUs. Keep one torch version, and check that NCCL matches."
            yield node.finding(
                "gpu-arch-dropped" if dropped else "gpu-arch-too-new",
                case.gpu_fault(case.takes_any_gpu and not _driver_is_too_old(node)),
                f"{gpu_name(gpu)} is too {'old' if dropped else 'new'} for torch {node.torch.get('torch')}",
                f"It is sm_{gpu.capability[0]}{gpu.capability[1]}; this build has {node.torch['architectures']}.",
                fix,
            )


def cuda_starts(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        error = node.torch.get("cuda_error")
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


def nccl_version(node: Subject) -> str | None:
    return node.torch.get("nccl_loaded") or node.torch.get("nccl")


def nccl_library(case: Case) -> Iterator[Finding]:
    for node in case.nodes:
        built, loaded = node.torch.get("nccl"), node.torch.get("nccl_loaded")
        if node.gpus and loaded and release(loaded) < release(built):
            summary = f"torch was built for NCCL {built}, but loads {loaded}"
            evidence = f"It comes from {node.torch.get('nccl_library')}."
            yield node.finding("nccl-library-shadowed", "warning", summary, evidence, _unshadow(node))
        elif node.gpus and " " in node.torch.get("nccl_packages", ""):
            summary = "two NCCL packages are installed, and one has overwritten the other"
            evidence = node.torch["nccl_packages"]
            yield node.finding("nccl-library-shadowed", "warning", summary, evidence, _unshadow(node))


def versions(case: Case) -> Iterator[Finding]:
    nodes = {node.name: node for node in case.nodes if "torch" in node.torch}
    nccl = {name: version for name, node in nodes.items() if node.gpus and (version := nccl_version(node))}
    torch = {name: node.torch["torch"].partition("+")[0] for name, node in nodes.items()}
    mismatched, drifted = odd_ones(nccl), odd_ones(torch)
    for name in mismatched:
        model = nodes[next(other for other in nccl if other not in mismatched)]
        refused = max(map(release, nccl.values())) >= _NCCL_REFUSES_OTHER_VERSIONS
        uses_nccl = case.takes_any_gpu and len(nccl) == len(case.nodes)
        severity: Severity = case.gpu_fault(uses_nccl) if refused else "warning"
        evidence = comparison({n: f"NCCL {version}, torch {nodes[n].torch['torch']}" for n, version in nccl.items()})
        summary = f"it has NCCL {nccl[name]} and {model.name} has {nccl[model.name]}; they must be equal"
        yield Finding("nccl-version-mismatch", severity, name, summary, evidence, _match(nodes[name], model))
    for name in drifted if not mismatched else ():
        model = nodes[next(other for other in torch if other not in drifted)]
        summary = f"it has torch {torch[name]} and {model.name} has {torch[model.name]}"
        yield Finding("version-drift", "warning", name, summary, comparison(torch), _match(nodes[name], model))


def _match(node: Subject, model: Subject) -> str:
    version, _, build = model.torch["torch"].partition("+")
    same_kind = re.fullmatch(r"cpu|cu\d+", build) and ("cuda" in node.torch) == ("cuda" in model.torch)
    return _install(node, f"torch=={version}", build if same_kind else None)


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
