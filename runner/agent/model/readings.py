"""What the agent reports about its machine. Sizes are bytes, loads percent, and None is unknown."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GpuProcess:
    """`run` and `rank` are set for a process of one of rankdeck's runs."""

    pid: int
    memory: int | None = None
    user: str | None = None
    command: str | None = None
    run: str | None = None
    rank: int | None = None


@dataclass(frozen=True, slots=True)
class Gpu:
    """`index` is nvidia-smi's. `throttle` holds NVML's bits; `error` says why the GPU does not answer."""

    index: int
    uuid: str | None = None
    name: str | None = None
    capability: tuple[int, int] | None = None
    utilization: float | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    temperature: float | None = None
    power: float | None = None
    power_limit: float | None = None
    throttle: int | None = None
    processes: tuple[GpuProcess, ...] | None = None
    error: str | None = None

    @property
    def throttle_reasons(self) -> tuple[str, ...]:
        """Why the GPU runs below its clocks. Being idle is no reason."""
        reported = self.throttle or 0
        # Some laptops report this one all the time.
        if self.temperature is not None and self.temperature < _COOL and (self.utilization or 0) < _IDLE:
            reported &= ~_SOFTWARE_THERMAL
        return tuple(words for bits, words in _THROTTLE_WORDS.items() if reported & bits)

    @property
    def is_full(self) -> bool:
        """Whether so little memory is free that Windows would have begun to move some into system RAM."""
        return bool(self.memory_used and self.memory_total and self.memory_total - self.memory_used < _LAST_BYTES)


_COOL, _IDLE = 70, 20
_LAST_BYTES = 512 << 20
_SOFTWARE_THERMAL = 0x20
_THROTTLE_WORDS = {
    0x60: "heat",
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x80: "power brake",
    0x02: "application clocks",
    0x10: "sync boost",
    0x100: "display clocks",
    0x200: "board limit",
    0x400: "reliability",
}


@dataclass(frozen=True, slots=True)
class Holder:
    """A run of any project that holds `gpus`, or the machine if it has none."""

    project: str
    job: str
    run: str
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Sample:
    """Rates are bytes a second. The disk is the one that holds the project."""

    gpus: tuple[Gpu, ...] = ()
    cpu: float | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    disk_free: int | None = None
    disk_read: float | None = None
    disk_write: float | None = None
    net_down: float | None = None
    net_up: float | None = None
    holders: tuple[Holder, ...] = ()


@dataclass(frozen=True)
class Driver:
    """`error` is NVML's complaint. With no NVIDIA library at all, every field is None."""

    version: str | None = None
    cuda: tuple[int, int] | None = None
    error: str | None = None


@dataclass(frozen=True)
class Machine:
    """`identity` is equal for nodes that are one machine, and changes when that machine boots.

    `rdma` is whether an InfiniBand or RoCE port is up.
    """

    hostname: str
    user: str
    home: str
    workdir: str
    identity: str
    kernel: str
    architecture: str
    wsl: bool
    cpus: int | None
    driver: Driver
    rdma: bool = False


@dataclass(frozen=True)
class Python:
    """An interpreter on a node. `source` says how it was found; `torch` is the version installed there."""

    path: str
    source: str
    version: str | None = None
    torch: str | None = None
    error: str | None = None
