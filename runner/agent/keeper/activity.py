"""Measures from outside whether a rank, with its children, is doing anything."""

import contextlib
import re
import subprocess
from collections.abc import Collection
from pathlib import Path

import psutil

from ..base import processes

_BUSY_CORES = 0.05
_BUSY_BYTES = 2048
"""More than the shim's own messages."""
_BUSY_SOCKET_RATE = 512
"""Bytes a second. More than NCCL's keep-alives, which arrive every second in a hang too."""


class Activity:
    def __init__(self, rank: psutil.Process, store_port: int, now: float) -> None:
        self._rank, self._store_port, self._read_at = rank, store_port, now
        self._cpu, self._moved = 0.0, 0
        self._received: dict[str, int] = {}
        self._received_at = now

    def read(self, now: float) -> tuple[bool, bool]:
        """Whether it has computed, and whether it has moved data, since the last reading.

        It blocks for up to a second. Any thread may call it, one call at a time.
        """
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
        return computed, transferred or self._has_received({process.pid for process in family}, now)

    def _has_received(self, pids: Collection[int], now: float) -> bool:
        """Whether any one TCP connection has brought more than keep-alives."""
        received = _bytes_received(pids, self._store_port)
        if received is None:
            return False
        least = _BUSY_SOCKET_RATE * (now - self._received_at)
        busy = any(count - self._received.get(ends, 0) > least for ends, count in received.items())
        self._received, self._received_at = received, now
        return busy


def _bytes_received(pids: Collection[int], store_port: int) -> dict[str, int] | None:
    """Bytes received on each TCP connection, which the I/O counters leave out. None where `ss` does not answer.

    The store is polled even in a hang, so it does not count.
    """
    try:
        command = ["ss", "-tinpHO", "dport", "!=", f":{store_port}"]
        listing = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=1).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    sockets = re.findall(r"(\S+:\d+ +\S+:\d+) .*?pid=(\d+).*bytes_received:(\d+)", listing)
    return {" ".join(ends.split()): int(count) for ends, pid, count in sockets if int(pid) in pids}


def out_of_memory_kills() -> int | None:
    """How many processes the kernel has killed for lack of memory since it booted. Any user may read this."""
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return None
