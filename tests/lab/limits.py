"""A host's CPU quota, memory limit and freezer, in cgroup v1 or v2."""

import contextlib
from pathlib import Path

import pytest

from .waiting import wait_until

ROOT = Path("/sys/fs/cgroup")
PERIOD_US = 10_000


def _is_unified():
    return (ROOT / "cgroup.controllers").exists()


def unified_parent(own, root=ROOT):
    """Where a host's group goes in cgroup v2: as near to `own` as controllers are handed down, but inside every limit.

    A group that holds processes hands no controller down. If ours has a limit, a host can be frozen but not capped.
    """
    for group in (own, *own.parents):
        limits = [path.read_text() for name in ("memory.max", "memory.high", "cpu.max") for path in group.glob(name)]
        is_limited = any(not limit.startswith("max") for limit in limits)
        handed_down = (group / "cgroup.subtree_control").read_text().split()
        if group == root or is_limited or {"cpu", "memory"} <= {*handed_down}:
            return group
    return root


def _parent(controller):
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        number, controllers, path = line.split(":", 2)
        if _is_unified() and number == "0":
            own = ROOT / path.lstrip("/")
            return unified_parent(own if own.is_dir() else ROOT)
        own = ROOT / controller / path.lstrip("/")
        if controller in controllers.split(",") and own.is_dir():
            return own
    return ROOT / controller


class Limits:
    """Groups are made on first use, as moving processes into one is slow."""

    def __init__(self, name, list_pids, on_create):
        self._name = name
        self._list_pids = list_pids
        self._on_create = on_create
        self._groups = set()

    def joining(self):
        """The start of a command line that runs the rest under these limits."""
        script = "".join(f"echo 0 >'{group}/cgroup.procs'; " for group in self._groups)
        return ["sh", "-c", script + 'exec "$@"', "sh"] if script else []

    def cpu(self, cores):
        quota = round(cores * PERIOD_US) if cores else None
        if _is_unified():
            self._set("cpu", "cpu.max", f"{quota or 'max'} {PERIOD_US}")
        else:
            self._set("cpu", "cpu.cfs_period_us", PERIOD_US)
            self._set("cpu", "cpu.cfs_quota_us", quota or -1)

    def memory(self, size):
        if _is_unified():
            self._set("memory", "memory.max", size or "max")
        else:
            self._set("memory", "memory.limit_in_bytes", size or -1)

    def freeze(self):
        if _is_unified():
            state = self._set("freezer", "cgroup.freeze", 1).with_name("cgroup.events")
        else:
            state = self._set("freezer", "freezer.state", "FROZEN")
        wait_until(lambda: {"frozen 1", "FROZEN"} & {*state.read_text().splitlines()}, what="the freeze")

    def thaw(self):
        for group in self._groups:
            for name, value in (("cgroup.freeze", "0"), ("freezer.state", "THAWED")):
                if (group / name).exists():
                    (group / name).write_text(value)

    def _set(self, controller, name, value):
        group = _parent(controller) / self._name
        if group not in self._groups:
            self._create(group)
        if not (group / name).exists():
            pytest.skip(f"the cgroup controller {controller} is not enabled")
        (group / name).write_text(str(value))
        return group / name

    def _create(self, group):
        self._on_create(group)
        try:
            group.mkdir()
        except OSError as error:
            pytest.skip(f"cannot make a cgroup: {error}")
        self._groups.add(group)
        moved = set()
        while outside := set(self._list_pids()) - moved:
            for pid in outside:
                with contextlib.suppress(ProcessLookupError):
                    (group / "cgroup.procs").write_text(str(pid))
            moved |= outside
