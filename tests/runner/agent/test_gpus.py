"""Drivers that are old, or stop answering. The profiles that do answer are tested through real agents."""

import threading

import pynvml
import pytest

from rankdeck.runner.agent import gpus
from tests.lab import nvml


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


def test_a_driver_that_hangs_later_leaves_each_gpu_named_and_unread(hang):
    cards = gpus.Gpus()
    hang("nvmlDeviceGetMemoryInfo")
    for _ in range(2):
        (gpu,) = cards.read()
        assert "5070 Ti" in gpu.name and gpu.utilization is None and "does not answer" in gpu.error
