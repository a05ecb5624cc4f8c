"""The links between nodes, as a matrix and from one node's side."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...runner.agent.model.tunnel_plan import TunnelPlan
from ...runner.network.links import PairLink
from ...runner.network.report import NetworkReport
from ...runner.network.rules.paths import bit_rate
from ...runner.text import plural, size
from .line import UNKNOWN, Line, Span, paragraph, table
from .units import megabytes, milliseconds

if TYPE_CHECKING:
    from ...runner.network.speed import SpeedReport

_MODELS = {"25M": 25e6, "1B": 1e9}
_WORDED_UP_TO = 8
_LEGEND = "· open  s via ssh  F filtered  R refused  N no route  M MTU  W wrong host  ? untested"
_MARKS = {
    "open": "·",
    "via ssh": "s",
    "local": "·",
    "untested": "?",
    "refused": "R",
    "filtered": "F",
    "no route": "N",
    "MTU": "M",
}


def _link(link: PairLink | None, brief: bool = False) -> Span:
    if not link or link.word == "untested":
        return ("untested" if link else UNKNOWN), "muted"
    if not link.ok:
        return f"✗ {link.word}", "error"
    measured = milliseconds(link.rtt_ms / 1000) if link.rtt_ms is not None else ""
    if link.bytes_per_second:
        measured = bit_rate(link.bytes_per_second)
    return (f"✓ {measured}" if brief and measured else f"✓ {link.word} {measured}".rstrip()), "good"


def matrix(report: NetworkReport, width: int) -> list[Line]:
    """A table of links, from the row's node to the column's. A large cluster gets one character a link."""
    nodes, links = list(report.routes), {(link.source, link.target): link for link in report.links}
    if len(nodes) <= _WORDED_UP_TO:
        brief = 17 * len(nodes) + 12 > width
        rows = [[(a, "strong"), *(_link(links.get((a, b)), brief) for b in nodes)] for a in nodes]
        return table(["FROM ↓  TO →", *nodes], rows)
    margin = max(map(len, nodes)) + 5
    ruler = "".join(f"{number:<5}" for number in range(1, len(nodes) + 1, 5))
    lines: list[Line] = [[(_LEGEND, "muted")], [("FROM ↓".ljust(margin) + ruler, "heading")]]
    for number, source in enumerate(nodes, 1):
        marks = [_mark(links.get((source, target))) for target in nodes]
        lines.append([(f"{number:>2} {source}".ljust(margin), ""), *marks])
    return lines


def _mark(link: PairLink | None) -> Span:
    if not link:
        return " ", ""
    return _MARKS.get(link.word, "W"), "good" if link.ok else "muted" if link.word == "untested" else "error"


def addresses(report: NetworkReport) -> list[Line]:
    rows = [[node, *report.routes[node], medium] for node, medium in report.media.items()]
    lines = table(["NODE", "ADDRESS", "INTERFACE", "LINK"], rows)
    if report.tunnel and (routes := _tunnel_routes(report, report.tunnel)):
        lines += [[], *table(["BETWEEN", "AND", "ROUTE"], routes)]
    return lines


def _tunnel_routes(report: NetworkReport, tunnel: TunnelPlan) -> list[list[str]]:
    """A row for each pair: the login that joins it, or the nodes in between."""
    logins = [link for link in tunnel.links if link.ip]
    rows = [[link.client, link.server, f"ssh to {link.ip} port {link.port}"] for link in logins]
    detours = [link for link in report.links if link.via and link.source < link.target]
    return rows + [[link.source, link.target, link.route] for link in detours]


def collective(measured: "SpeedReport", width: int) -> list[Line]:
    trial = measured.trial
    rows = [
        [size(each.size), milliseconds(each.seconds), f"{megabytes(each.bus_bandwidth)} MB/s"] for each in trial.timings
    ]
    title = f"ALL-REDUCE ON {trial.backend.upper()}, {plural(trial.world_size, 'rank').upper()}"
    lines = table([title, "TIME", "BUS BANDWIDTH"], rows, (1, 2)) if rows else []
    for name, count in _MODELS.items():
        if (seconds := measured.sync_seconds(4 * count)) is not None:
            lines += paragraph(f"Synchronising {name} parameters in fp32 takes about {seconds:,.2f} s a step.", width)
    return lines


def both_ways(links: Sequence[PairLink], node: str) -> list[Line]:
    out = {link.target: link for link in links if link.source == node}
    back = {link.source: link for link in links if link.target == node}
    rows: list[list[str | Span]] = [[peer, _link(out.get(peer)), _link(back.get(peer))] for peer in out | back]
    return table(["PEER", "TO IT", "FROM IT"], rows) if rows else []
