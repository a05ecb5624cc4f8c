"""Combines what is wrong now with what earlier checks found, for a screen that stays open."""

import dataclasses
from collections.abc import Iterable, Sequence

from ..findings import Finding, by_urgency
from ..network.report import NetworkReport
from ..nodes.snapshot import NodeState
from ..runs.merged import Run
from .live import live_findings


def current_findings(
    nodes: Iterable[NodeState], live_runs: Iterable[Run], links: NetworkReport | None
) -> list[Finding]:
    found = [finding for run in live_runs for finding in run.findings]
    found += [finding for node in nodes for finding in live_findings(node)]
    return [*found, *links.findings] if links else found


def with_waiting_time(finding: Finding, run: Run, slowest: tuple[int, float] | None) -> Finding:
    """Add to a throttling GPU's finding how long the other ranks wait for it.

    `slowest` is the rank that holds the others up, and the share of their time that they wait.
    """
    if finding.id != "gpu-throttled" or not slowest:
        return finding
    rank, waiting = slowest
    if any(view.rank == rank and view.node == finding.node for view in run.ranks):
        return dataclasses.replace(finding, summary=f"{finding.summary}; others wait {waiting:.0%}")
    return finding


def with_earlier(current: Sequence[Finding], earlier: Iterable[Finding]) -> list[Finding]:
    """Merge current and earlier findings, most urgent first. For one id and node, the current one wins."""
    named = {(finding.id, finding.node) for finding in current}
    return by_urgency([*current, *(old for old in earlier if (old.id, old.node) not in named)])
