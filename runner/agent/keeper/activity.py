"""Measures from outside whether a rank, with its children, is doing anything."""

import contextlib
import re
import subprocess
from collections.abc import Collection
from pathlib import Path

import psutil

from . import processes

_BUSY_CORES = 0.05
_BUSY_BYTES = 2048
"""More than the shim's own messages."""


class Activity:
    def __init__(self, rank: psutil.Process, store_port: int, now: float) -> None:
        self._rank, self._store_port, self._read_at = rank, store_port, now
        self._cpu, self._moved, self._received = 0.0, 0, 0

    def read(self, now: float) -> tuple[bool, bool]:
        """Whether it has computed, and whether it has moved data, since the last reading."""
        family = [self._rank, *processes.below(self._rank)]
        cpu, moved = 0.0, 0
        for process in family:
            # Where /proc/PID/io is absent, empty or of another shape, psutil raises Python's own errors.
            with contextlib.suppress(psutil.Error, AttributeError, OSError, RuntimeError, ValueError):
                cpu += sum(process.cpu_times()[:4])
                counters = process.io_counters()
                moved += counters.read_chars + counters.write_chars
        computed = abs(cpu - self._cpu) > _BUSY_CORES * (now - self._read_at)
        transferred = abs(moved - self._moved) > _BUSY_BYTES
        self._cpu, self._moved, self._read_at = cpu, moved, now
        if not transferred:
            received = _bytes_received({process.pid for process in family}, self._store_port)
            transferred, self._received = received != self._received, received
        return computed, transferred


def _bytes_received(pids: Collection[int], store_port: int) -> int:
    """Over TCP, which the I/O counters leave out. The store is polled even in a hang, so it does not count."""
    try:
        command = ["ss", "-tinpHO", "dport", "!=", f":{store_port}"]
        listing = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=1).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    sockets = re.findall(r"pid=(\d+).*bytes_received:(\d+)", listing)
    return sum(int(count) for pid, count in sockets if int(pid) in pids)


def out_of_memory_kills() -> int | None:
    """How often the kernel has killed for memory since it booted. Unlike its log, any user may read this."""
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return None
