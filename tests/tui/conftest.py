"""Fixtures for the tests of the screen."""

import asyncio
import importlib
import types

import pytest

from tests.tui import recorded


@pytest.fixture
def terminal(monkeypatch):
    """A colour terminal with UTF-8 and no desktop, whatever runs the tests."""
    for name in ("LC_ALL", "LC_CTYPE", "NO_COLOR", "TEXTUAL_THEME", "COLORFGBG", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"LANG": "en_US.UTF-8", "TERM": "xterm", "COLORTERM": "truecolor"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def still(terminal, monkeypatch):
    """For a recorded cluster: the views' clocks stand at its time, and nothing is probed or warmed."""
    clock = types.SimpleNamespace(time=lambda: recorded.NOW, monotonic=lambda: recorded.UPTIME)
    for view in ("view", "main", "node", "run", "runs"):
        monkeypatch.setattr(importlib.import_module(f"rankdeck.tui.screens.{view}"), "time", clock)
    monkeypatch.setattr("rankdeck.runner.nodes.snapshot._EPOCH", 0.0)
    monkeypatch.setattr("rankdeck.runner.network.port_monitor.PortMonitor.run", lambda _: asyncio.Event().wait())
    monkeypatch.setattr("rankdeck.runner.jobs.keep_warm.KeepWarm.run", lambda *_: asyncio.Event().wait())
