"""Reads NVIDIA GPUs through NVML. Any one query may fail, and then only its field is unknown."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import pynvml

from ..model.readings import Driver, Gpu, GpuProcess
from .busiest import describe

T = TypeVar("T")
_NEVER_ANSWERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_OUT_OF_ORDER = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_START_PATIENCE, _READ_PATIENCE = 15.0, 3.0
_WEDGED_AFTER = 60.0
"""A busy or waking GPU can keep a query waiting for some seconds."""
_NO_ANSWER = "The NVIDIA driver does not answer"


class _Call(threading.Thread, Generic[T]):
    """Runs `work` in a thread of its own, since a call into a wedged driver never returns."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._work = work
        self.result: T | None = None
        self.began = time.monotonic()
        self.start()

    def run(self) -> None:
        self.result = self._work()


@functools.cache
def _started() -> "_Call[tuple[Driver, list[GpuReader]]]":
    call = _Call(_start)
    call.join(_START_PATIENCE)
    return call


def _start() -> tuple[Driver, list["GpuReader"]]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Driver(error=None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error)), []
    cuda = _attempt(pynvml.nvmlSystemGetCudaDriverVersion)
    found = Driver(_attempt(pynvml.nvmlSystemGetDriverVersion), cuda and (cuda // 1000, cuda % 1000 // 10))
    return found, [GpuReader(index) for index in range(_attempt(pynvml.nvmlDeviceGetCount) or 0)]


def driver() -> Driver:
    started = _started().result
    return started[0] if started else Driver(error=_NO_ANSWER)


class Gpus:
    """All of the machine's GPUs."""

    def __init__(self) -> None:
        self._call: _Call[tuple[Gpu, ...]] | None = None

    def read(self) -> tuple[Gpu, ...]:
        """The GPUs' readings. While the driver is slow they are unknown, and only a long silence is an error."""
        readers = started[1] if (started := _started().result) else []
        if not readers:
            return ()
        if not self._call:
            self._call = _Call(lambda: tuple(reader.read() for reader in readers))
            self._call.join(_READ_PATIENCE)
        call = self._call
        if not call.is_alive():
            self._call = None
        error = _NO_ANSWER if time.monotonic() - call.began > _WEDGED_AFTER else None
        return call.result or tuple(reader.unread(error) for reader in readers)


def _attempt(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except Exception:  # Not only NVMLError: some WSL2 drivers return names that are not UTF-8.
        return None


class GpuReader:
    def __init__(self, index: int) -> None:
        self._index = index
        self._handle = _attempt(pynvml.nvmlDeviceGetHandleByIndex, index)
        self._unsupported: set[tuple[object, ...]] = set()
        self._error = None if self._handle else "The driver gives no handle for this GPU"
        self._owners: dict[int, tuple[Any, ...]] = {}
        self._fixed = (self._query("GetUUID"), self._query("GetName"), self._query("GetCudaComputeCapability"))

    def _query(self, name: str, *arguments: object) -> Any:
        if not self._handle or (name, *arguments) in self._unsupported:
            return None
        try:
            return getattr(pynvml, f"nvmlDevice{name}")(self._handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value in _NEVER_ANSWERED:
                self._unsupported.add((name, *arguments))
            elif error.value in _OUT_OF_ORDER:
                self._error = str(error)
        except Exception:  # An older pynvml lacks the function, or the driver's text is not UTF-8.
            self._unsupported.add((name, *arguments))
        return None

    def _either(self, newer: str, older: str, *arguments: object) -> Any:
        value = self._query(newer, *arguments)
        return self._query(older, *arguments) if value is None else value

    def unread(self, error: str | None) -> Gpu:
        return Gpu(self._index, *self._fixed, error=error)

    def read(self) -> Gpu:
        if self._handle:
            self._error = None
        load = self._query("GetUtilizationRates")
        # The second version is nvidia-smi's. The first counts what the driver reserves as used.
        memory = self._query("GetMemoryInfo", pynvml.nvmlMemory_v2) or self._query("GetMemoryInfo")
        return Gpu(
            self._index,
            *self._fixed,
            utilization=None if load is None else load.gpu,
            memory_used=None if memory is None else memory.used,
            memory_total=None if memory is None else memory.total,
            temperature=self._either("GetTemperatureV", "GetTemperature", pynvml.NVML_TEMPERATURE_GPU),
            power=_watts(self._query("GetPowerUsage")),
            power_limit=_watts(self._either("GetEnforcedPowerLimit", "GetPowerManagementLimit")),
            throttle=self._either("GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"),
            processes=self._processes(),
            error=self._error,
        )

    def _processes(self) -> tuple[GpuProcess, ...] | None:
        computing = self._either("GetComputeRunningProcesses", "GetComputeRunningProcesses_v2")
        if computing is None:
            return None
        self._owners = {item.pid: self._owners.get(item.pid) or describe(item.pid) for item in computing}
        return tuple(GpuProcess(item.pid, item.usedGpuMemory, *self._owners[item.pid]) for item in computing)


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000
