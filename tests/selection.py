"""`--quick`, and the last lines of a run that left tests out."""

from pathlib import Path

import pytest

from tests.lab import missing_requirement

RUNNER = Path(__file__).parent / "runner"
IMPORT_TORCH = ["train", "rank/hooks/test_pulse.py", "setup/test_on_hosts.py", "setup/test_mixed_flavours.py"]
START_RUNS = [
    "agent/keeper/test_keeper.py",
    "agent/keeper/test_nccl_hangs.py",
    "config/test_identity.py",
    "nodes/test_session.py",
    "rank/hooks/test_compress.py",
    "rank/hooks/test_timing.py",
    "rank/hooks/test_balance.py",
    "rank/start/test_shim.py",
    "rank/start/test_own_code.py",
    "rank/start/test_warm.py",
]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Only the short tests that need no torch or test hosts.")


def pytest_ignore_collect(collection_path, config):
    left_out = [RUNNER / path for path in (*IMPORT_TORCH, *START_RUNS)]
    return (config.getoption("--quick") and collection_path in left_out) or None


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        return "needs_lab" not in item.fixturenames and not any(map(item.get_closest_marker, ("slow", "torch")))

    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """After pytest's own summary, where it cannot be missed."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if not terminal or hasattr(config, "workerinput"):
        return
    if config.getoption("--quick"):
        terminal.write_line("NOT RUN: the tests on test hosts, with torch or of whole runs. `make test` as root does.")
    elif skipped := [
        report for report in terminal.stats.get("skipped", ()) if "test hosts need" in str(report.longrepr)
    ]:
        terminal.write_line(
            f"NOT RUN: {len(skipped)} tests on test hosts, because {missing_requirement()}.", yellow=True
        )
