"""Drivers that are old, or stop answering. The profiles that do answer are tested through real agents."""

import threading

import pynvml
import pytest

from rankdeck.runner.agent.machine import gpus
from rankdeck.runner.agent.model.readings import Gpu
from tests.lab import nvml, wait_until


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setenv("STAND_IN_NVML_PROFILE", "desktop")
    monkeypatch.setattr(pynvml, "nvmlLib", pynvml.CDLL(str(nvml.library())))
    gpus._started.cache_clear()
    yield
    gpus._started.cache_clear()


@pytest.fixture
def hang(driver, monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(gpus, "_READ_PATIENCE", 0.5)
    return lambda name: monkeypatch.setattr(pynvml, name, lambda *_: never.wait())


@pytest.fixture
def library(driver, monkeypatch):
    """Replaces a function of the C library, below pynvml."""
    return lambda name, function: monkeypatch.setitem(pynvml._nvmlGetFunctionPointer_cache, name, function)


def test_memory_in_use_leaves_out_what_the_driver_reserves_as_nvidia_smi_does(library):
    def memory(_, result):
        result._obj.total, result._obj.reserved, result._obj.used = 1000, 30, 2
        return pynvml.NVML_SUCCESS

    library("nvmlDeviceGetMemoryInfo_v2", memory)
    (gpu,) = gpus.Gpus().read()
    assert (gpu.memory_used, gpu.memory_total) == (2, 1000)


def test_an_older_driver_is_asked_in_the_older_way(library):
    for name in ("GetMemoryInfo_v2", "GetComputeRunningProcesses_v3"):
        library(f"nvmlDevice{name}", lambda *_: pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    library("nvmlDeviceGetComputeRunningProcesses_v2", lambda *_: pynvml.NVML_SUCCESS)
    cards = gpus.Gpus()
    for _ in range(2):
        (gpu,) = cards.read()
        assert gpu.memory_used and gpu.processes == ()


def test_a_gpu_that_needs_a_reset_says_so(library):
    library("nvmlDeviceGetUtilizationRates", lambda *_: pynvml.NVML_ERROR_RESET_REQUIRED)
    assert "restart" in gpus.Gpus().read()[0].error


def test_a_driver_that_hangs_at_the_start_is_an_error_and_no_gpus(hang, monkeypatch):
    monkeypatch.setattr(gpus, "_START_PATIENCE", 0.1)
    hang("nvmlInit")
    assert "does not answer" in gpus.driver().error and gpus.Gpus().read() == ()


def test_a_driver_that_hangs_later_leaves_each_gpu_unread_and_is_an_error_only_in_the_end(hang, monkeypatch):
    cards = gpus.Gpus()
    hang("nvmlDeviceGetMemoryInfo")
    for _ in range(2):
        (gpu,) = cards.read()
        assert "5070 Ti" in gpu.name and gpu.utilization is None and gpu.error is None
    monkeypatch.setattr(gpus, "_WEDGED_AFTER", 0.1)
    assert "does not answer" in cards.read()[0].error


def test_a_slow_answer_is_used_when_it_comes(driver, monkeypatch):
    answers = threading.Semaphore(0)
    monkeypatch.setattr(gpus, "_READ_PATIENCE", 0.01)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda _: answers.acquire() and 5000)
    cards = gpus.Gpus()
    assert cards.read()[0].power is None
    answers.release()
    wait_until(lambda: cards.read()[0].power == 5, what="the slow reading")


@pytest.mark.parametrize(
    ("bits", "temperature", "load", "reasons"),
    [(0x21, 41, 0, ()), (0x20, 87, 0, ("heat",)), (0x20, 65, 99, ("heat",)), (0x40, 41, 0, ("heat",))],
)
def test_a_cool_idle_laptop_is_not_throttling_on_heat(bits, temperature, load, reasons):
    assert Gpu(0, utilization=load, temperature=temperature, throttle=bits).throttle_reasons == reasons
