"""The grid: a row for each GPU, or for each node that has none. Columns depend on the width, never on a reading."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...runner.agent.model.readings import Gpu, Holder, Sample
from ...runner.doctor.live import HARMFUL_THROTTLES
from ...runner.nodes.snapshot import STALE_AFTER, History, NodeState
from ...runner.runs.merged import Run
from ...runner.text import duration
from .line import UNKNOWN, Line, Role, Span, cell, joined
from .units import gibibytes, megabytes, meter, milliseconds, reading, sparkline

if TYPE_CHECKING:
    from ...runner.network.port_monitor import PortStatus

RowKey = tuple[str, int]
_NUMBERS = {"VRAM", "TEMP", "POWER", "CPU", "RAM", "PING"}
_LONG_TITLES = {"VRAM": "VRAM GiB", "RAM": "RAM GiB", "NET": "NET MB/s"}


def _highest(name: str) -> Callable[[NodeState], float]:
    return lambda node: -max((getattr(gpu, name) or 0 for gpu in node.gpus if node.online), default=-1)


ORDERS: dict[str, Callable[[NodeState], object]] = {
    "file order": lambda node: 0,
    "name": lambda node: re.sub(r"\d+", lambda digits: digits[0].zfill(9), node.name.lower()),
    "state": lambda node: node.online,
    "load": _highest("utilization"),
    "memory": _highest("memory_used"),
    "temperature": _highest("temperature"),
    "power": _highest("power"),
    "ping": lambda node: -(node.ping or 0),
}


def gpu_name(gpu: Gpu) -> str:
    name = re.sub(r"^(NVIDIA |GeForce |Tesla )+", "", gpu.name or "").removesuffix(" GPU")
    return name or f"GPU {gpu.index}"


def is_stale(node: NodeState, now: float) -> bool:
    return node.online and now - node.sampled_at > STALE_AFTER


def node_state(node: NodeState, now: float) -> Span:
    if node.down:
        return "✗ down", "error"
    if not node.online:
        return "◐ connecting", "muted"
    return (f"stale {duration(now - node.sampled_at)}", "warning") if is_stale(node, now) else ("● online", "good")


def absence(node: NodeState, now: float) -> Line:
    """Why a node has no readings."""
    if not node.down:
        return [node_state(node, now)]
    seen = f"last seen {duration(now - node.sampled_at)} ago" if node.sample else ""
    retry_at = node.down.retry_at
    retry = "" if retry_at is None else f"retry in {duration(retry_at - now + 1)}" if retry_at > now else "retrying"
    more = "".join(f" · {text}" for text in (seen, retry) if text)
    return [(f"✗ down: {node.down.reason}", "error"), (more, "muted")]


def rows(nodes: Collection[NodeState], wanted: str, order: str, now: float) -> list[RowKey]:
    """The rows whose node, GPU or state holds every word of `wanted`."""
    words, keys = wanted.lower().split(), []
    for node in sorted(nodes, key=ORDERS[order]):  # type: ignore[arg-type]
        gpus: Sequence[Gpu | None] = (node.gpus if node.online else ()) or [None]
        about = f"{node.name} {node_state(node, now)[0]} {node.down.reason if node.down else ''}"
        for position, gpu in enumerate(gpus):
            if not words or all(word in f"{about} {(gpu and gpu.name) or ''}".lower() for word in words):
                keys.append((node.name, position))
    return keys


def columns(nodes: Collection[NodeState], width: int, run_width: int) -> tuple[dict[str, int], int]:
    """Each column's width, and the gap between them. `run_width` is the least for RUN, or 0 for none."""
    name = max((len(node.name) for node in nodes), default=0)
    models = {(gpu.name, len(node.gpus) > 1): gpu for node in nodes for gpu in node.gpus}
    model = max((len(gpu_name(gpu)) + 2 * several for (_, several), gpu in models.items()), default=8)
    widths = {"NODE": min(max(4, name), 8), "STATE": 0, "RUN": run_width, "RANK": 4}
    widths |= {"GPU": min(max(8, model), 11), "LOAD": 4}
    widths |= {"VRAM": 8, "TEMP": 4, "POWER": 5, "CPU": 0, "RAM": 0, "NET": 9, "PING": 6, "PORTS": 8}
    gap = 1

    def spare() -> int:
        used = [size for size in widths.values() if size]
        return width - sum(used) - gap * (len(used) - 1)

    for column in ("NET", "POWER", "PING", "TEMP"):
        if spare() < 0:
            widths[column] = 0
    wishes = [("PORTS", 10), ("NODE", min(name, 14)), ("LOAD", 13), ("gap", 2), ("GPU", min(model, 16))]
    wishes += [("RUN", max(20, 2 * run_width))] if run_width else []
    wishes += [("LOAD", 19), ("STATE", 9), ("CPU", 4), ("RAM", 9), ("NET", 11), ("TEMP", 9), ("PORTS", 12)]
    wishes += [("NODE", min(name, 30)), ("GPU", min(model, 30))]
    for column, size in wishes:
        before = dict(widths), gap
        if column == "gap":
            gap = size
        else:
            widths[column] = max(widths[column], size)
        if spare() < 0:
            widths, gap = before
    if widths["LOAD"] >= 13:
        widths["LOAD"] += max(0, min(spare(), 100))
    return {column: size for column, size in widths.items() if size}, gap


def strangers(node: NodeState, project: str) -> list[Holder]:
    """Other projects' runs on the node."""
    holders = node.sample.holders if node.online and node.sample else ()
    return [holder for holder in holders if holder.project != project]


def _holds(gpus: Sequence[str], gpu: Gpu | None) -> bool:
    return not gpus if gpu is None else gpu.uuid in gpus or str(gpu.index) in gpus


def _held_by(
    holders: Sequence[Run], others: Sequence[Holder], gpu: Gpu | None, watched: Run | None, width: int
) -> Span:
    """The end of the run's id and what tells it apart, or another project and its job."""
    if not holders:
        if stranger := next((each for each in others if _holds(each.gpus, gpu)), None):
            return f"{stranger.project}: {stranger.job} {stranger.run[-4:]}", "muted"
        other = next((process.run for process in (gpu and gpu.processes) or () if process.run), None)
        return other[-4:] if other else UNKNOWN, "muted"
    run = holders[0]
    about = (
        f"+{len(holders) - 1}" if holders[1:] else f" {run.arguments if run.label.sweep else run.label.name or run.job}"
    )
    return run.id[-4:] + (about if holders[1:] or width > 10 else ""), "accent" if watched in holders else ""


@dataclass(frozen=True)
class Grid:
    project: str
    nodes: Mapping[str, NodeState]
    history: Mapping[str, History]
    run: Run | None
    live_runs: Sequence[Run]
    left_out: Collection[str]
    local: Collection[str]
    ports: Callable[[str], "PortStatus | None"]
    now: float
    widths: Mapping[str, int]
    gap: int

    def heading(self) -> Line:
        titles = (
            cell(_LONG_TITLES.get(name, name), size, "heading", name in _NUMBERS) for name, size in self.widths.items()
        )
        return joined(([title] for title in titles), " " * self.gap)

    def row(self, key: RowKey, leads: bool) -> Line:
        """One GPU's row. The node's own columns are filled only in the row that `leads` its GPUs."""
        node, position = self.nodes[key[0]], key[1]
        cells: dict[str, Span | Line] = {"NODE": (node.name, "strong" if leads else "faint")}
        if node.name in self.left_out:
            cells = {"NODE": (node.name, "muted" if leads else "faint"), "RANK": ("out", "warning")}
        if not node.online or not node.sample:
            mark = [("  left out", "warning")] if node.name in self.left_out else []
            return [*self._fit("NODE", cells["NODE"]), (" " * self.gap, ""), *absence(node, self.now), *mark]  # type: ignore[list-item]
        gpu = node.gpus[position] if node.gpus else None
        holders = self._holders(node, gpu)
        shown = self.run if self.run in holders or not holders else holders[0]
        cells = {
            "RUN": _held_by(holders, strangers(node, self.project), gpu, self.run, self.widths.get("RUN", 0)),
            "RANK": (self._ranks(shown, node, gpu), ""),
            **cells,
        }
        cells |= self._gpu_cells(node, gpu, position) if gpu else self._cpu_cells(node, node.sample)
        if leads:
            cells |= self._node_cells(node, node.sample)
        stale = is_stale(node, self.now)
        if stale and leads:
            cells["STATE" if "STATE" in self.widths else "GPU"] = node_state(node, self.now)
        line = joined((self._fit(name, cells.get(name, ("", ""))) for name in self.widths), " " * self.gap)
        return [(text, role if role == "warning" else "muted") for text, role in line] if stale else line

    def _fit(self, column: str, content: Span | Line) -> Line:
        if isinstance(content, list):
            return content
        text, role = content
        return [cell(text, self.widths[column], role, column in _NUMBERS)]  # type: ignore[arg-type]

    def _holders(self, node: NodeState, gpu: Gpu | None) -> list[Run]:
        def is_here(run: Run) -> bool:
            return any(seen.live and seen.via == node.name and _holds(seen.record.gpus, gpu) for seen in run.current)

        return list(filter(is_here, self.live_runs))

    def _ranks(self, run: Run | None, node: NodeState, gpu: Gpu | None) -> str:
        if not run or run.over:
            return UNKNOWN
        record = next((seen.record for seen in run.current if seen.via == node.name), None)
        ranks = [view.rank for view in run.ranks if record and view.node == record.node]
        if record and gpu and len(node.gpus) > 1:
            seen_here = [p.rank for p in gpu.processes or () if p.run == run.id and p.rank is not None]
            given = [rank for rank, uuid in zip(ranks, record.gpus, strict=False) if uuid in (gpu.uuid, str(gpu.index))]
            ranks = sorted(set(seen_here)) or given or (ranks if not record.gpus and not gpu.index else [])
        return UNKNOWN if not ranks else str(ranks[0]) if len(ranks) == 1 else f"{ranks[0]}-{ranks[-1]}"

    def _load(self, percent: float | None, past: Sequence[float]) -> Line:
        width, number = self.widths["LOAD"], cell(reading(percent, "%"), 4, right=True)
        if width < 13:
            return [number]
        bar = min(20, max(8, width // 3)) if width >= 19 else width - 5
        spark = width - bar - 6
        trend: Line = [(" " + sparkline(past, spark, (0, 100)), "trend")] if spark > 0 else []
        return [*meter(None if percent is None else percent / 100, bar), (" ", ""), number, *trend]

    def _gpu_cells(self, node: NodeState, gpu: Gpu, position: int) -> dict[str, Span | Line]:
        name = f"{gpu.index} {gpu_name(gpu)}" if len(node.gpus) > 1 else gpu_name(gpu)
        throttled = any(reason in HARMFUL_THROTTLES for reason in gpu.throttle_reasons)
        heat: Role = "warning" if throttled else ""
        temperature = reading(gpu.temperature, "°")
        if throttled:
            word = "hot" if "heat" in gpu.throttle_reasons else "slow"
            temperature = f"{word} {temperature}" if self.widths.get("TEMP", 0) > 4 else f"!{temperature}"
        return {
            "GPU": ("✗ GPU lost", "error") if gpu.error else (name, ""),
            "LOAD": self._load(gpu.utilization, self.history[node.name].of_gpu(position, "utilization")),
            "VRAM": (gibibytes(gpu.memory_used, gpu.memory_total), ""),
            "TEMP": (temperature, heat),
            "POWER": (reading(gpu.power, " W"), ""),
        }

    def _cpu_cells(self, node: NodeState, sample: Sample) -> dict[str, Span | Line]:
        broken = node.machine and node.machine.driver.error
        return {
            "GPU": ("no driver", "warning") if broken else ("CPU only", "muted"),
            "LOAD": self._load(sample.cpu, self.history[node.name].of_node("cpu")),
            **dict.fromkeys(("VRAM", "TEMP", "POWER"), (UNKNOWN, "")),
        }

    def _node_cells(self, node: NodeState, sample: Sample) -> dict[str, Span | Line]:
        ports: Span = (UNKNOWN, "")
        if status := self.ports(node.name):
            mark = "✓ " if status.ok else "✗ "
            forms = (mark + status.word, status.word, mark + status.word.split()[-1])
            fitting = next((form for form in forms if len(form) <= self.widths["PORTS"]), status.word)
            ports = (fitting, "good" if status.ok else "error")
        rates = (sample.net_down, sample.net_up)
        return {
            "STATE": node_state(node, self.now),
            "CPU": (reading(sample.cpu, "%"), ""),
            "RAM": (gibibytes(sample.memory_used, sample.memory_total), ""),
            "NET": (UNKNOWN if rates == (None, None) else "↓{:<3} ↑{}".format(*map(megabytes, rates)), ""),
            "PING": ("local", "muted") if node.name in self.local else (milliseconds(node.ping), ""),
            "PORTS": ports,
        }
