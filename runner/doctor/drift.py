"""The table of what each node has, with the odd ones marked. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..text import duration
from .rules.case import Subject, odd_ones
from .rules.machine import clock_is_off
from .rules.torch_build import nccl_version, supports

ODD_MARK = "*"
_MOST_COLUMNS = 6
_IN_STEP = "in step"


@dataclass(frozen=True)
class DriftRow:
    """`values` are by node, and None where unknown or not applicable."""

    label: str
    values: dict[str, str | None]
    odd: tuple[str, ...]

    def cell(self, node: str) -> str:
        value = self.values[node] or "-"
        return f"{value} {ODD_MARK}" if node in self.odd else value


@dataclass(frozen=True)
class Drift:
    nodes: tuple[str, ...]
    rows: tuple[DriftRow, ...]

    @property
    def has_odd(self) -> bool:
        return any(row.odd for row in self.rows)

    def cells(self) -> list[list[str]]:
        """The heading, then the rows. In a large cluster, nodes that are alike share a column."""
        groups: dict[object, list[str]] = {}
        for node in self.nodes:
            alike = tuple(row.values[node] for row in self.rows)
            groups.setdefault(alike if len(self.nodes) > _MOST_COLUMNS else node, []).append(node)
        heading = [
            ", ".join(group) if len(group) < 3 else f"{group[0]} and {len(group) - 1} more" for group in groups.values()
        ]
        body = [[row.label, *(row.cell(first) for first, *_ in groups.values())] for row in self.rows]
        return [["", *heading], *body]


def drift(nodes: Sequence[Subject]) -> Drift:
    """Compare the nodes' software and clocks. A row that has no value on any node is left out."""

    def row(label: str, read: Callable[[Subject], str | None], good: str | None = None) -> DriftRow:
        values = {node.name: read(node) for node in nodes}
        known = {name: value for name, value in values.items() if value}
        return DriftRow(label, values, tuple([n for n in known if known[n] != good] if good else odd_ones(known)))

    def package_row(package: str) -> DriftRow:
        def read(node: Subject) -> str | None:
            return (node.packages.versions.get(package) or "missing") if node.packages else None

        return row(package, read)

    installed = (node.packages.versions for node in nodes if node.packages)
    packages = sorted({name for own in installed for name, version in own.items() if version} - {"torch"})
    rows = [
        row("Python", lambda node: node.torch.python or _installed(node, "version")),
        row("torch", lambda node: node.torch.version or _installed(node, "torch")),
        row("CUDA", lambda node: (node.torch.cuda or "none") if node.torch.version else None),
        row("NCCL", nccl_version),
        row("driver", lambda node: node.driver.version),
        row("torch supports GPU", _support, good="yes"),
        *map(package_row, packages),
        row("clock", _clock, good=_IN_STEP),
    ]
    return Drift(tuple(node.name for node in nodes), tuple(row for row in rows if any(row.values.values())))


def _installed(node: Subject, field: str) -> str | None:
    """A version that the node's own Python reported; None for a container, which has another Python."""
    return None if node.spec.container else getattr(node.state.python, field, None)


def _support(node: Subject) -> str | None:
    if not node.gpus or not node.torch.version:
        return None
    verdicts = {supports(node, gpu) if node.torch.cuda else False for gpu in node.gpus}
    return "no" if False in verdicts else None if None in verdicts else "yes"


def _clock(node: Subject) -> str | None:
    offset = node.state.clock_offset
    if offset is None:
        return None
    if not clock_is_off(offset, node.state.ping):
        return _IN_STEP
    return f"{duration(round(abs(offset)))} {'ahead' if offset > 0 else 'behind'}"
