"""Findings that need no probe: they follow from a node's latest snapshot."""

import dataclasses
from typing import TYPE_CHECKING

from ..explain.catalogue import CAUSES
from ..findings import Finding
from .rules.machine import unreachable

if TYPE_CHECKING:
    from ..nodes.snapshot import NodeState

HARMFUL_THROTTLES = ("heat", "hardware slowdown", "power brake")
"""A GPU under full load is at its power cap by design."""


def live_findings(node: "NodeState") -> list[Finding]:
    """What is wrong with the node now. No text holds a reading, so a finding stays the same while its cause does."""
    if down := node.down:
        summary = f"{node.name} is down: {down.reason}"
        return [dataclasses.replace(unreachable(node.name, down, None), summary=summary)]
    found = []
    if complaint := node.machine and node.machine.driver.error:
        cause = "driver-library-mismatch" if "mismatch" in complaint.lower() else "driver-not-loaded"
        summary = f"The NVIDIA driver of {node.name} does not answer"
        found.append(Finding(cause, "warning", node.name, summary, f"NVML: {complaint}", CAUSES[cause].fix))
    for gpu in node.gpus:
        name = f"GPU {gpu.index} of {node.name}" if len(node.gpus) > 1 else f"{node.name}'s GPU"
        if gpu.error:
            cause, summary = "gpu-fell-off-bus", f"{name} does not answer"
            found.append(Finding(cause, "error", node.name, summary, f"NVML: {gpu.error}", CAUSES[cause].fix))
        elif gpu.throttle and (why := [word for word in gpu.throttle_reasons if word in HARMFUL_THROTTLES]):
            cause, summary = "gpu-throttled", f"{name} is throttling on {why[0]}"
            evidence = f"NVML's reasons for lowered clocks: {', '.join(why)}"
            found.append(Finding(cause, "warning", node.name, summary, evidence, CAUSES[cause].fix))
    return found
