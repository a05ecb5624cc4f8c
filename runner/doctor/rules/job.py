"""Whether each node has what the job's command names."""

import posixpath
import shlex
from collections.abc import Iterator

from ...agent.machine.containers import ENGINES, INSTALL_PODMAN
from ...agent.model.layout import named_file
from ...agent.model.spec import NodeSpec, RunSpec
from ...findings import Finding, Severity
from ...text import size
from .case import Case, Subject, comparison, odd_ones
from .command import named_paths


def entry_file(spec: RunSpec) -> str | None:
    """The script or program that the command starts, where it is given as a path."""
    return named_file(spec.command) if spec.command else None


def entry_module(spec: RunSpec) -> str | None:
    return spec.command[1] if spec.command[:1] == ("-m",) and len(spec.command) > 1 else None


def needed_programs(spec: RunSpec, node: NodeSpec) -> list[tuple[str, ...]]:
    """Programs that must be on the node's PATH. Any one of each group will do."""
    if node.container:
        return [ENGINES]
    groups: list[tuple[str, ...]] = [("mpirun",)] if spec.launcher == "mpirun" else []
    if spec.command and spec.command[0] != "-m" and not entry_file(spec):
        groups.append(spec.command[:1])
    return groups


def entry_point(case: Case) -> Iterator[Finding]:
    script, module = entry_file(case.spec), entry_module(case.spec)
    for node, host in case.hosts():
        # An image may bring the script itself.
        if script and script not in host.paths and not (node.spec.container and posixpath.isabs(script)):
            evidence = f"There is no {posixpath.join(node.spec.workdir, script)}."
            yield _missing(node, f"the script {script} is missing", evidence)
        elif module and host.module_found is False:
            evidence = f"It is not in {node.spec.workdir}, and {node.spec.python} has not installed it."
            yield _missing(node, f"the module {module} is missing", evidence)


def _missing(node: Subject, summary: str, evidence: str) -> Finding:
    if node.syncs:
        fix = "Correct the job's `command`. If the file is in the project, take it out of .gitignore or `exclude`."
    else:
        fix = f"Copy it there, or correct `workdir` or remove `sync = false` under [nodes.{node.name}]."
    return node.finding("path-missing-on-worker", "error", summary, evidence, fix)


def programs(case: Case) -> Iterator[Finding]:
    fixes = {ENGINES: INSTALL_PODMAN, ("mpirun",): "sudo apt install openmpi-bin"}
    for node, host in case.hosts():
        # The doctor starts the container, and so says more than this could.
        for group in needed_programs(case.spec, node.spec) if case.launching or not node.spec.container else ():
            if not set(group) & set(host.programs):
                evidence = f"It is neither on the PATH of an SSH login nor beside {node.spec.python}."
                fix = fixes.get(group, "Install it there, or give its full path in the job's `command`.")
                yield node.finding("program-missing", "error", f"{' or '.join(group)} is missing", evidence, fix)


def checkpoints(case: Case) -> Iterator[Finding]:
    # The built-in trainer checks its own checkpoints, and copies them between nodes.
    for named in named_paths(case.spec.command) if not case.built_in else ():
        if named.role == "input":
            continue
        path, copies = named.path, {node.name: host.paths.get(named.path) for node, host in case.hosts()}
        sound = {name: copy.mark for name, copy in copies.items() if copy and not copy.damage}
        differing = odd_ones(sound)
        for node, _ in case.hosts():
            copy, fix = (copies[node.name], _copy_fix(case, path, node, [n for n in sound if n not in differing]))
            if copy and copy.damage:
                severity: Severity = "error" if named.role == "resume" and copy.mark else "warning"
                yield node.finding("corrupt-checkpoint", severity, f"{path} is damaged", copy.damage, fix)
            elif sound and not copy:
                evidence = f"It is on {', '.join(sound)}. That is enough only if no rank of {node.name} reads it."
                yield node.finding("no-shared-fs-resume", "warning", f"{path} is not on this node", evidence, fix)
            elif node.name in differing:
                evidence = comparison({name: f"bytes and hash {mark}" for name, mark in sound.items()})
                summary = f"{path} is not the same checkpoint as on the other nodes"
                yield node.finding("no-shared-fs-resume", "warning", summary, evidence, fix)


def _copy_fix(case: Case, path: str, node: Subject, holders: list[str]) -> str:
    if not holders:
        return "Use an earlier checkpoint. To prevent this, save under a temporary name and then rename."
    source, target = (posixpath.join(case.spec.node(name).workdir, path) for name in (holders[0], node.name))
    return f"Copy {shlex.quote(source)} on {holders[0]} to {shlex.quote(target)} on {node.name}."


def inputs(case: Case) -> Iterator[Finding]:
    for path in (named.path for named in named_paths(case.spec.command) if named.role == "input"):
        sizes = {node.name: host.paths[path].size for node, host in case.hosts() if path in host.paths}
        files = {node.name for node, host in case.hosts() if path in host.paths and host.paths[path].mark}
        differing = odd_ones({name: sizes[name] for name in sizes if name in files})
        for node, _ in case.hosts() if sizes else ():
            fix = _copy_fix(case, path, node, [name for name in sizes if name not in differing])
            if node.name not in sizes:
                summary, evidence = f"{path} is not on this node", f"It is on {', '.join(sizes)}."
                yield node.finding("path-missing-on-worker", "warning", summary, evidence, fix)
            elif node.name in differing:
                summary = f"{path} has another size here; ranks with unequal data wait for each other"
                evidence = comparison({name: f"{size(count)} ({count:,} bytes)" for name, count in sizes.items()})
                yield node.finding("uneven-inputs", "warning", summary, evidence, fix)


def script_choices(case: Case) -> Iterator[Finding]:
    """Combinations in the source that work on one GPU and fail under DDP."""
    traits = case.traits
    if "reentrant" in traits and "find-unused" in traits:
        yield Finding(
            "ddp-reentrant-checkpoint",
            "warning",
            None,
            "re-entrant checkpointing and find_unused_parameters fail together in the first backward pass",
            f"{traits['reentrant']} and {traits['find-unused']} turn them on.",
            "Pass use_reentrant=False.",
        )
    for node in case.nodes if "quantised" in traits and "fixed-device-map" in traits else ():
        if node.spec.nproc > 1 and len(node.gpus) > 1:
            yield node.finding(
                "quantized-device-map",
                "warning",
                "every rank would load the quantised model on the same GPU",
                f"{traits['fixed-device-map']} gives one device_map to all {node.spec.nproc} ranks.",
                'device_map={"": int(os.environ["LOCAL_RANK"])}',
            )
