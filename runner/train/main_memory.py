"""How much main memory this process may still take, and how it reuses what it has."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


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
