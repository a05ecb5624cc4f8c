"""Findings, in one line or in full."""

from collections import Counter
from collections.abc import Sequence

from ...runner.doctor.finding import Finding, Severity
from ...runner.errors import RankdeckError
from ...runner.text import plural
from .line import BLANK, Line, Role, cell, joined, paragraph

_ROLES: dict[Severity, Role] = {"error": "error", "warning": "warning", "info": "muted"}


def headline(finding: Finding, width: int = 7) -> Line:
    named = not finding.node or finding.node in finding.summary
    summary = finding.summary if named else f"{finding.node}: {finding.summary}"
    return [cell(finding.severity, width + 1, _ROLES[finding.severity]), (summary, "")]


def tally(findings: Sequence[Finding]) -> Line:
    counts = Counter(finding.severity for finding in findings)
    nouns: dict[Severity, str] = {"error": "error", "warning": "warning", "info": "note"}
    return joined(
        [(plural(counts[kind], noun), _ROLES[kind])] for kind, noun in nouns.items() if counts[kind]
    )


def details(finding: Finding, width: int) -> list[Line]:
    label, (summary, _) = headline(finding)
    lines = paragraph(summary, width, "strong", label)
    if finding.evidence:
        lines += paragraph(finding.evidence, width, "", cell("seen", 8, "muted"))
    if finding.fix:
        lines += paragraph(finding.fix, width, "accent", cell("fix", 8, "muted"))
    return lines


def failure(error: RankdeckError, width: int) -> list[Line]:
    lines = paragraph(error.message, width)
    for finding in error.findings:
        lines += [BLANK, *details(finding, width)]
    return [*lines, BLANK, *paragraph(error.fix, width, "accent")] if error.fix else lines
