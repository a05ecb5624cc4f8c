"""The keeper's two clocks. Neither reads the node's date, which may be hours off after a sleep."""

import time

_PAUSE = 5.0


def uptime() -> float:
    """Seconds since boot, for time-outs. Unlike `time.monotonic`, it counts time asleep."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class RunClock:
    """Wall time that jumps forward to the latest peer timestamp, so that all nodes' incidents sort in causal order."""

    def __init__(self, start: float) -> None:
        self._offset = start - uptime()
        self._checked = uptime(), time.monotonic()

    def now(self) -> float:
        return uptime() + self._offset

    def catch_up(self, told: float) -> None:
        self._offset = max(self._offset, told - uptime())

    def pause(self) -> str | None:
        """Words for how this machine has stood still since the last call, if it has. Call it often."""
        before, self._checked = self._checked, (uptime(), time.monotonic())
        passed, awake = self._checked[0] - before[0], self._checked[1] - before[1]
        if passed - awake > 1:
            return f"was asleep for {passed - awake:.0f} s"
        return f"stood still for {passed:.0f} s, asleep or frozen" if passed > _PAUSE else None
