"""Describes the machine once, then samples it every second.

psutil and pynvml are imported where they are used: the operator imports this module only to name its functions.
"""

import collections
import contextlib
import functools
import getpass
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from ..base import places
from ..base.places import machine_identity
from ..model.readings import Holder, Machine, Sample
from ..model.record import Record
from ..model.run_folder import RunFolder
from .system_files import text

T = TypeVar("T")
INTERVAL = 1.0
# Their traffic is local, or is counted again on the real interface.
_VIRTUAL = ("lo", "docker", "veth", "br-", "virbr", "tailscale", "wg", "tun", "podman")


def machine(workdir: str) -> Machine:
    from . import gpus

    system = os.uname()
    return Machine(
        hostname=system.nodename,
        user=_known(getpass.getuser) or str(os.getuid()),
        home=str(Path.home()),
        workdir=str(places.expand(workdir)),
        identity=machine_identity(),
        kernel=system.release,
        architecture=system.machine,
        wsl=is_wsl(),
        cpus=os.cpu_count(),
        driver=gpus.driver(),
        rdma=has_active_rdma_port(Path("/sys/class/infiniband")),
    )


def is_wsl() -> bool:
    return "microsoft" in os.uname().release.lower()


def has_active_rdma_port(devices: Path) -> bool:
    return any(text(state).endswith(": ACTIVE") for state in devices.glob("*/ports/*/state"))


def clock() -> float:
    return time.time()


def samples(workdir: str) -> Iterator[Sample]:
    import psutil

    from . import gpus

    cards, folder = gpus.Gpus(), places.expand(workdir)
    disk, network = _Rates(_disk_counters), _Rates(_network_counters)
    keepers = LiveKeepers()
    # psutil's first reading only sets the baseline.
    _known(psutil.cpu_percent)
    cpu = None
    while True:
        began = time.monotonic()
        memory = _known(psutil.virtual_memory)
        space = _known(lambda: psutil.disk_usage(str(places.nearest_existing(folder))))
        (disk_read, disk_write), (net_down, net_up) = disk.read(), network.read()
        yield Sample(
            gpus=cards.read(),
            cpu=cpu,
            memory_used=memory.total - memory.available if memory else None,
            memory_total=memory.total if memory else None,
            disk_free=space.free if space else None,
            disk_read=disk_read,
            disk_write=disk_write,
            net_down=net_down,
            net_up=net_up,
            holders=tuple(Holder(project, each.job, each.run, each.gpus) for project, each in keepers.at_work()),
        )
        time.sleep(max(0.1, began + INTERVAL - time.monotonic()))
        cpu = _known(psutil.cpu_percent)


def _known(read: Callable[[], T]) -> T | None:
    with contextlib.suppress(Exception):
        return read()
    return None


class LiveKeepers:
    """Finds this machine's keepers, of every project. A folder whose keeper has ended is looked at only once."""

    def __init__(self) -> None:
        self._boot = places.boot_identity()
        self._ended: dict[Path, set[str]] = collections.defaultdict(set)

    def at_work(self, found: Callable[[RunFolder], None] = lambda folder: None) -> Iterator[tuple[str, Record]]:
        """The project and record of each run that holds something. `found` is told of every keeper that lives."""
        for runs in places.state_root().glob("*/runs"):
            for name in set(_known(functools.partial(os.listdir, runs)) or ()) - self._ended[runs]:
                folder = RunFolder(runs / name)
                # One that died keeps its socket, and may be revived.
                is_final = os.path.exists(folder.path / "record.json") and not os.path.exists(folder.path / "control")
                if _known(folder.is_alive):
                    found(folder)
                    record = folder.read()
                    if record and record.phase != "ended" and record.boot == self._boot:
                        yield runs.parent.name, record
                elif is_final:
                    self._ended[runs].add(name)


class _Rates:
    """Turns a pair of byte counters into bytes a second."""

    def __init__(self, counters: Callable[[], tuple[int, int] | None]) -> None:
        self._counters = counters
        self._previous: tuple[int, int] | None = None
        self._read_at = 0.0

    def read(self) -> tuple[float | None, float | None]:
        before, current, now = self._previous, _known(self._counters), time.monotonic()
        span, self._previous, self._read_at = now - self._read_at, current, now
        # A counter falls when a device goes away.
        if not before or not current or current[0] < before[0] or current[1] < before[1]:
            return None, None
        return round((current[0] - before[0]) / span), round((current[1] - before[1]) / span)


def _disk_counters() -> tuple[int, int] | None:
    import psutil

    disks = [disk for name, disk in psutil.disk_io_counters(perdisk=True, nowrap=False).items() if _is_real_disk(name)]
    return (sum(disk.read_bytes for disk in disks), sum(disk.write_bytes for disk in disks)) if disks else None


@functools.cache
def _is_real_disk(name: str) -> bool:
    """Whether `name` is a physical disk. Traffic through a partition, LVM, LUKS or RAID is counted again there."""
    return os.path.exists(f"/sys/block/{name}/device")


def _network_counters() -> tuple[int, int]:
    import psutil

    cards = psutil.net_io_counters(pernic=True, nowrap=False)
    real = [card for name, card in cards.items() if not name.startswith(_VIRTUAL)]
    return sum(card.bytes_recv for card in real), sum(card.bytes_sent for card in real)
