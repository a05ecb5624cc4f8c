"""The top line: the project, the cluster's totals and the run. Detail gives way on a narrow screen."""

from collections.abc import Collection

from ...runner.nodes.snapshot import NodeState
from ...runner.runs.merged import Run
from ...runner.text import plural
from . import run as run_text
from .line import Line, clip, joined, length
from .units import gibibytes, reading


def _totals(nodes: Collection[NodeState]) -> list[Line]:
    online = [node for node in nodes if node.online]
    gpus = [gpu for node in online for gpu in node.gpus]
    down = any(node.down for node in nodes)
    parts: list[Line] = [[(f"{len(online)}/{len(nodes)}", "error" if down else "strong"), (" nodes", "muted")]]
    if gpus:
        parts.append([(plural(len(gpus), "GPU"), "muted")])
    memory = [(gpu.memory_used, gpu.memory_total) for gpu in gpus]
    if known := [(used, total) for used, total in memory if used is not None and total is not None]:
        parts.append([(f"{gibibytes(*map(sum, zip(*known, strict=True)))} GiB", "muted")])
    if watts := [gpu.power for gpu in gpus if gpu.power is not None]:
        parts.append([(reading(sum(watts), " W"), "muted")])
    return parts


def run_badge(run: Run | None, others: int, launching: str | None, now: float, width: int) -> Line:
    """The run's part of the header.

    `others` counts the runs that train beside `run`. A job that is `launching` takes its place.
    """
    if launching:
        job, state, more = launching, "starting", ""
    elif run:
        job, state, more = run.job, run_text.state_word(run), f" {run_text.age(run, now)}".rstrip()
    else:
        return [("no run", "muted")]
    return [
        *clip([(job, "")], width // 6),
        (" ", ""),
        run_text.badge(state),
        (f"{more} +{others}" if others else more, "muted"),
    ]


def header(project: str, nodes: Collection[NodeState], right: Line, readonly: bool, width: int) -> Line:
    name = clip([(project, "strong")], width // 5)
    left: Line = [("rankdeck  ", "key"), *name, ("  read-only" if readonly else "", "warning")]
    totals = _totals(nodes)
    while len(totals) > 1 and length([*left, *joined(totals), *right]) + 6 > width:
        totals.pop()
    middle = joined(totals)
    spare = max(2, width - length([*left, *middle, *right]))
    gap = min(max(3, (width - length(middle)) // 2 - length(left)), max(1, spare - 3))
    return [*left, (" " * gap, ""), *middle, (" " * (spare - gap), ""), *right]
