"""The warning of a full GPU under WSL2, on written-out readings."""

from types import SimpleNamespace

import pytest

from rankdeck.runner.agent.keeper import health
from rankdeck.runner.agent.machine import gpus
from rankdeck.runner.agent.model.readings import Gpu

MIB = 1 << 20


async def test_it_warns_while_the_runs_own_gpu_stays_full(monkeypatch):
    free, shown, seen = [4000, 100, 4000, 100, 100, 4000], set(), []

    def read(_):
        seen.append(bool(shown))
        own = Gpu(0, "GPU-own", memory_used=(8000 - free.pop(0)) * MIB, memory_total=8000 * MIB)
        return own, Gpu(1, "GPU-other", memory_used=8000 * MIB, memory_total=8000 * MIB)

    monkeypatch.setattr(gpus.Gpus, "read", read)
    monkeypatch.setattr(health, "_INTERVAL", 0)
    context = SimpleNamespace(node="a", notify=lambda notice: shown.add(notice.id), retract=shown.discard)
    monkeypatch.setattr(health, "is_wsl", lambda: False)
    await health.warn_of_spills(context, ["GPU-own"])
    assert not seen
    monkeypatch.setattr(health, "is_wsl", lambda: True)
    with pytest.raises(IndexError):
        await health.warn_of_spills(context, ["GPU-own"])
    assert seen == [False, False, False, False, False, True, False]
