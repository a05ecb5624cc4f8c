"""How much main memory this process may still take, and how it reuses what it has."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc reuse a pass's memory for the next, as torch's allocator does on a GPU.

    By default it gives large blocks back to the kernel, and each step pays again to have their pages cleared. That
    costs most on the rank with the largest share, and after each change of shares.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # The most that glibc allows.


def available(with_swap: bool = False) -> int | None:
    """Bytes, within the limits of this process's control groups. None where the system is not Linux."""
    try:
        machine = _figures(PROC / "meminfo")
    except OSError:
        return None
    free = 1024 * (machine["MemAvailable"] + (machine["SwapFree"] if with_swap else 0))
    return max(0, min([free, *_room_in_control_groups()]))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE)}


def _room_in_control_groups() -> Iterator[int]:
    """What each limit leaves, as set by Docker or systemd. The page cache does not count as taken."""
    membership = PROC / "self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, taken = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        own = Path(name.lstrip("/"))
        for folder in (CGROUPS / controllers / each for each in (own, *own.parents)):
            # A group with no limit has no such file, or "max" in it.
            with suppress(OSError, ValueError, KeyError):
                yield int((folder / limit).read_text()) - _figures(folder / "memory.stat")[taken]
