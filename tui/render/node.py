"""The tabs of a node's pane."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...runner.agent.machine.busiest import BusyProcess
from ...runner.agent.model.readings import Gpu, GpuProcess
from ...runner.agent.network.facts import NetworkFacts
from ...runner.doctor.live import HARMFUL_THROTTLES
from ...runner.nodes.snapshot import History, NodeState
from ...runner.text import size
from .grid import absence, gpu_name
from .line import BLANK, UNKNOWN, Line, Span, cell, fields, length, paragraph, section, table
from .units import gibibytes, per_second, reading, sparkline

if TYPE_CHECKING:
    from ...runner.doctor.drift import Drift
    from ...runner.doctor.examine import NodeFacts

_TREND_SECONDS = 60


def why_down(node: NodeState, now: float, reconnect: str, width: int) -> list[Line]:
    lines = [absence(node, now)]
    if node.down:
        lines += [BLANK, *paragraph(node.down.message, width, label=cell("seen", 6, "muted"))]
        lines += paragraph(node.down.fix, width, "accent", cell("fix", 6, "muted")) if node.down.fix else []
        lines += [BLANK, [(f"{reconnect} tries again now.", "muted")]]
    return lines


def _clocks(gpu: Gpu) -> Span:
    if gpu.error:
        return f"✗ {gpu.error}", "error"
    harmful = any(reason in HARMFUL_THROTTLES for reason in gpu.throttle_reasons)
    words = ", ".join(gpu.throttle_reasons) or (UNKNOWN if gpu.throttle is None else "none")
    return words, "warning" if harmful else "muted"


def overview(node: NodeState, history: History, width: int) -> list[Line]:
    sample = node.sample
    if not sample:
        return []
    rows: list[list[str | Span]] = [
        [
            f"{gpu.index} {gpu_name(gpu)}",
            reading(gpu.utilization, "%"),
            gibibytes(gpu.memory_used, gpu.memory_total),
            reading(gpu.temperature, "°"),
            reading(gpu.power, "") + (f"/{gpu.power_limit:.0f} W" if gpu.power_limit else " W" if gpu.power else ""),
            _clocks(gpu),
        ]
        for gpu in node.gpus
    ]
    lines = table(["GPU", "LOAD", "VRAM GiB", "TEMP", "POWER", "THROTTLE"], rows, range(1, 5)) if rows else []
    cores = f" of {node.machine.cpus} threads" if node.machine and node.machine.cpus else ""
    free = UNKNOWN if sample.disk_free is None else size(sample.disk_free)
    meters = [
        ("CPU", reading(sample.cpu, "%") + cores, "cpu", 100),
        ("RAM", f"{gibibytes(sample.memory_used, sample.memory_total)} GiB", "memory_used", sample.memory_total),
        ("Disk", f"{free} free, writes {per_second(sample.disk_write)}", "disk_write", None),
        ("Network", f"↓ {per_second(sample.net_down)}  ↑ {per_second(sample.net_up)}", "net_down", None),
    ]
    for name, text, key, top in meters:
        line: Line = [cell(name, 9, "heading"), cell(text, 37)]
        room = max(1, min(_TREND_SECONDS, width - length(line)))
        past = history.of_node(key)[-room:]
        highest = top or max([1e6, *(value for value in past if value > 0)])
        lines.append([*line, (sparkline(past, room, (0, highest)), "trend")])
    return lines


def processes(
    node: NodeState, busiest: Sequence[BusyProcess] | None, names: Mapping[str, str], width: int
) -> list[Line]:
    """What runs on the node's GPUs, if it has any, and on its CPUs. `names` are those of the project's runs, by id."""
    rows = [
        [str(item.pid), item.user or UNKNOWN, f"{item.cpu:.0f}%", size(item.memory), *_what_it_is(item, names)]
        for item in busiest or ()
    ]
    heading = ["PID", "USER", "CPU", "RAM", "RUN", "COMMAND"]
    on_cpus = table(heading, rows, right=(0, 2, 3)) if rows else paragraph("Asking the node…", width, "muted")
    if not node.gpus:
        return on_cpus
    return [*section("GPUs", _gpu_processes(node, names, width)), *section("CPU and memory", on_cpus)]


def _what_it_is(process: BusyProcess | GpuProcess, names: Mapping[str, str]) -> list[str | Span]:
    """A process's run and command."""
    owner: Span = ("another project's run", "muted") if process.run else ("", "")
    if process.run and process.run in names:
        rank = "" if process.rank is None else f" rank {process.rank}"
        owner = (f"● {names[process.run]}{rank}", "good")
    return [owner, process.command or UNKNOWN]


def _gpu_processes(node: NodeState, names: Mapping[str, str], width: int) -> list[Line]:
    rows: list[list[str | Span]] = []
    for gpu in node.gpus:
        for process in gpu.processes or ():
            memory = UNKNOWN if process.memory is None else size(process.memory)
            user = process.user or UNKNOWN
            rows.append([str(gpu.index), str(process.pid), user, memory, *_what_it_is(process, names)])
    lines = table(["GPU", "PID", "USER", "VRAM", "RUN", "COMMAND"], rows, (0, 1, 3)) if rows else []
    if silent := [str(gpu.index) for gpu in node.gpus if gpu.processes is None]:
        return [*lines, *paragraph(f"The driver lists no processes for GPU {', '.join(silent)}.", width, "muted")]
    return lines or [[("Nothing computes on them.", "muted")]]


def network(facts: NetworkFacts, chosen: str | None, links: Sequence[Line], width: int) -> list[Line]:
    interfaces: list[list[str | Span]] = [
        [
            card.name,
            card.kind,
            ("up", "") if card.up else ("down", "muted"),
            UNKNOWN
            if not card.speed
            else f"{card.speed / 1000:g} Gbit/s"
            if card.speed >= 1000
            else f"{card.speed} Mbit/s",
            str(card.mtu or UNKNOWN),
            (f"{address} ● chosen", "good") if address and address.ip == chosen else str(address or UNKNOWN),
        ]
        for card in facts.interfaces
        for address in card.addresses or [None]
    ]
    ports = [[str(port.port), port.ip, port.command or UNKNOWN] for port in facts.listening or ()]
    firewall = f"{facts.firewall} is on" if facts.firewall else "none is seen; only root sees rules loaded by hand"
    ephemeral = "{}-{}".format(*facts.ephemeral) if facts.ephemeral else None
    unlisted: list[Line] = [[("Not known." if facts.listening is None else "None.", "muted")]]
    return [
        *section("Interfaces", table(["NAME", "KIND", "STATE", "SPEED", "MTU", "ADDRESS"], interfaces, (3, 4))),
        *section("Links", links),
        *section("Firewall", fields([("State", firewall), ("Ranks' ports", ephemeral)], width)),
        *section("Listening", table(["PORT", "ADDRESS", "PROCESS"], ports, (0,)) if ports else unlisted),
    ]


def environment(node: NodeState, facts: "NodeFacts", drift: "Drift", width: int) -> list[Line]:
    rows: list[list[str | Span]] = []
    for row in drift.rows:
        own = row.values.get(node.name)
        others: dict[str, list[str]] = {}
        for name, value in row.values.items():
            if value and value != own:
                others.setdefault(value, []).append(name)
        differing = "; ".join(
            f"{value} on {', '.join(names) if len(names) < 3 else f'{len(names)} nodes'}"
            for value, names in others.items()
        )
        compared = own and sum(map(bool, row.values.values())) > 1
        note: Span = (differing, "warning") if differing else ("same" if compared else UNKNOWN, "muted")
        rows.append([(row.label, "muted"), (own or UNKNOWN, "warning" if node.name in row.odd else ""), note])
    pairs: list[tuple[str, str | Span | None]] = []
    if python := node.python:
        pairs.append(("Python", f"{python.path} (from {python.source})"))
    if problem := (python and python.error) or facts.torch.import_error or facts.torch.cuda_error:
        pairs.append(("Problem", (problem, "error")))
    if machine := node.machine:
        mode = (facts.windows and facts.windows.networking_mode) or "unknown"
        pairs += [
            ("Login", f"{machine.user}@{machine.hostname}"),
            ("Folder", machine.workdir),
            ("Kernel", f"{machine.kernel} {machine.architecture}"),
            ("WSL2", f"yes; networking mode {mode}" if machine.wsl else "no"),
            ("Driver's CUDA", "up to {}.{}".format(*machine.driver.cuda) if machine.driver.cuda else None),
        ]
    versions = table(["", "THIS NODE", "OTHER NODES"], rows)
    return [*section("Versions", versions), *section("Machine", fields(pairs, width))]
