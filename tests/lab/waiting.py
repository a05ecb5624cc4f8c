"""Waiting on a condition instead of sleeping."""

import time


def wait_until(condition, timeout=60, what="the condition"):
    """Return the first truthy value of `condition()`."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value
