"""A driver that stops answering. The profiles that do answer are tested through real agents."""

import threading

import pynvml
import pytest

from rankdeck.runner.agent import gpus
from tests.lab import nvml


@pytest.fixture
def hang(monkeypatch):
    never = threading.Event()
    monkeypatch.setenv("STAND_IN_NVML_PROFILE", "desktop")
    monkeypatch.setattr(pynvml, "nvmlLib", pynvml.CDLL(str(nvml.library())))
    monkeypatch.setattr(gpus, "_READ_PATIENCE", 0.5)
    gpus._started.cache_clear()
    yield lambda name: monkeypatch.setattr(pynvml, name, lambda *_: never.wait())
    gpus._started.cache_clear()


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
