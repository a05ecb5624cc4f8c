"""Everything that the checks before a launch need from a node, in one call that mostly reads files."""

import contextlib
import os
import re
import resource
import shutil
import socket
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ...base import places
from ...base.environment import in_container, process_environment
from ..system_files import lines, number, output, text
from .paths import PathFacts, path_facts
from .power import Power, power

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Question:
    """What a job needs on the node. With `thorough`, slow programs may be asked too.

    `gone` are files that the command may start and that the project lacks. Sync removes its own copy of one.
    """

    workdir: str
    python: str
    env: dict[str, str] = field(default_factory=dict)
    paths: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    module: str | None = None
    gone: tuple[str, ...] = ()
    thorough: bool = False


@dataclass(frozen=True)
class Space:
    free: int
    total: int


@dataclass(frozen=True)
class Nvidia:
    """What the kernel says, where NVML may not answer. `cards` are PCI addresses; `faults` its Xid lines."""

    cards: tuple[str, ...] = ()
    module_version: str | None = None
    iommu: bool = False
    faults: tuple[str, ...] = ()


@dataclass(frozen=True)
class HostFacts:
    """A node's answer to a `Question`.

    `memory` heeds control groups. `file_limit` is the hard one. `interfaces` have their addresses.
    `programs` are those of the question that were found. `nccl_settings` come from nccl.conf and the login.
    """

    disk: Space | None = None
    shm: Space | None = None
    memory: Space | None = None
    file_limit: int | None = None
    interfaces: dict[str, tuple[str, ...]] = field(default_factory=dict)
    paths: dict[str, PathFacts] = field(default_factory=dict)
    programs: tuple[str, ...] = ()
    module_found: bool | None = None
    nccl_settings: dict[str, str] = field(default_factory=dict)
    power: Power = field(default_factory=Power)
    nvidia: Nvidia = field(default_factory=Nvidia)
    in_container: bool = False


def host_facts(question: Question) -> HostFacts:
    workdir = places.expand(question.workdir)
    environment = process_environment(question.python, question.env)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    leaving, module_found = _written_by_sync(workdir, question.gone), None
    if question.module:
        from .packages import has_module

        module_found = not leaving and has_module(question.python, workdir, environment, question.module)
    return HostFacts(
        disk=_space(places.nearest_existing(workdir)),
        shm=_space(Path("/dev/shm")),
        memory=_memory(),
        file_limit=None if hard_limit == resource.RLIM_INFINITY else hard_limit,
        interfaces=_interfaces(),
        paths=path_facts(str(workdir), tuple(path for path in question.paths if path not in leaving)),
        programs=tuple(name for name in question.programs if shutil.which(name, path=environment["PATH"])),
        module_found=module_found,
        nccl_settings=_nccl_settings(),
        power=power(question.thorough),
        nvidia=_nvidia() if question.thorough else Nvidia(),
        in_container=in_container(),
    )


def _written_by_sync(workdir: Path, paths: tuple[str, ...]) -> list[str]:
    if not (present := [path for path in paths if os.path.exists(workdir / path)]):
        return []
    from ...sync.store import Store

    files = Store(str(workdir)).read_manifest().files
    return [path for path in present if (known := files.get(os.path.normpath(path))) and known.written]


def _space(folder: Path) -> Space | None:
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(folder)
        # Some network and virtual file systems report a size of nothing.
        return Space(usage.free, usage.total) if usage.total else None
    return None


def _memory() -> Space:
    machine = psutil.virtual_memory()
    limit = min([machine.total, *_cgroup_limits()])
    return Space(min(machine.available, limit), limit)


def _cgroup_limits() -> list[int]:
    files = []
    for line in lines("/proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            files += [Path("/sys/fs/cgroup", controllers, folder, name) for folder in (group, *group.parents)]
    return [limit for limit in map(number, files) if limit]


def _interfaces() -> dict[str, tuple[str, ...]]:
    return {
        name: tuple(entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6))
        for name, entries in psutil.net_if_addrs().items()
    }


def _nccl_settings() -> dict[str, str]:
    written = lines("/etc/nccl.conf") + lines(Path.home() / ".nccl.conf")
    settings = {match[1]: match[2] for line in written if (match := re.match(r"(NCCL_\w+)=(.*)", line))}
    return settings | {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}


def _nvidia() -> Nvidia:
    cards = [
        device
        for device in sorted(Path("/sys/bus/pci/devices").glob("*"))
        if text(device / "vendor") == _NVIDIA
        and text(device / "class").startswith(_DISPLAY_CLASS)
        and "vfio" not in os.path.realpath(device / "driver")
    ]
    version = re.search(r" (\d{3}\.[\d.]+) ", text("/proc/driver/nvidia/version"))
    kernel_log = cards and output("journalctl", "--dmesg", "--quiet", "--no-pager", "--grep", "NVRM: Xid")
    return Nvidia(
        cards=tuple(device.name for device in cards),
        module_version=version[1] if version else None,
        iommu=any(text(device / "iommu_group/type").startswith("DMA") for device in cards),
        faults=tuple((kernel_log or "").splitlines()[-20:]),
    )
