"""`rankdeck status`."""

from typing import TYPE_CHECKING

import typer

from ...runner.text import size
from . import common, output
from .output import UNKNOWN

if TYPE_CHECKING:
    from ...runner.agent.model.readings import Gpu
    from ...runner.nodes.cluster import Cluster
    from ...runner.nodes.snapshot import NodeState

EXAMPLE = "rankdeck status --json"


def status(config: common.ConfigOption = None, json: common.JsonOption = False) -> None:
    """Print one snapshot of every node. Exits 1 if one is unreachable."""
    nodes = common.connected(common.load_or_local(config), _snapshot)
    if json:
        output.as_json({"nodes": [_as_json(node) for node in nodes]})
    else:
        heading = ("NODE", "STATE", "GPU", "LOAD", "VRAM", "TEMP", "POWER", "RAM", "PYTHON")
        output.table(heading, [row for node in nodes for row in _rows(node)])
        for node in nodes:
            if node.down:
                output.note(f"{node.name}: {node.down.message} {node.down.fix}".rstrip())
            elif node.machine and node.machine.driver.error:
                output.note(f"{node.name}: NVML says: {node.machine.driver.error}. Run `rankdeck doctor`.")
    raise typer.Exit(0 if all(node.online for node in nodes) else 1)


async def _snapshot(cluster: "Cluster") -> list["NodeState"]:
    from ...runner.tasks import on_each

    async def look(node: str) -> None:
        await cluster.await_first_contact([node])
        await cluster.python(node)

    await on_each(cluster.nodes, look)
    return list(cluster.nodes.values())


def _as_json(node: "NodeState") -> dict[str, object]:
    fields = ("uuid", "name", "utilization", "memory_used", "memory_total", "temperature", "power")
    gpus = [{field: getattr(gpu, field) for field in fields} for gpu in node.gpus if node.online]
    return {
        "name": node.name,
        "online": node.online,
        "error": node.down and f"{node.down.reason}: {node.down.message}",
        "python": node.python and node.python.path,
        "torch": node.python and node.python.torch,
        "gpus": gpus,
    }


def _rows(node: "NodeState") -> list[tuple[str, ...]]:
    if node.down or not node.sample:
        return [(node.name, f"down: {node.down.reason}" if node.down else "connecting", *[UNKNOWN] * 7)]
    python = UNKNOWN
    if found := node.python:
        holds = found.error or (f"torch {found.torch}" if found.torch else "no torch")
        python = f"{found.path} ({holds}; from {found.source})"
    first, *others = [_gpu_cells(gpu) for gpu in node.gpus] or [("none", *[UNKNOWN] * 4)]
    memory = _fraction(node.sample.memory_used, node.sample.memory_total)
    return [(node.name, "online", *first, memory, python), *[("", "", *cells, "", "") for cells in others]]


def _gpu_cells(gpu: "Gpu") -> tuple[str, ...]:
    def reading(value: float | None, unit: str) -> str:
        return UNKNOWN if value is None else f"{value:.0f}{unit}"

    return (
        gpu.name or f"GPU {gpu.index}",
        reading(gpu.utilization, "%"),
        _fraction(gpu.memory_used, gpu.memory_total),
        reading(gpu.temperature, " C"),
        reading(gpu.power, " W"),
    )


def _fraction(used: int | None, total: int | None) -> str:
    return UNKNOWN if used is None or total is None else f"{size(used)} / {size(total)}"
