"""Findings, in one line or in full."""

from collections import Counter
from collections.abc import Sequence

from ...runner.errors import RankdeckError
from ...runner.findings import Finding, Severity
from ...runner.text import plural
from .line import BLANK, Line, Role, cell, clip, flat, joined, paragraph

_ROLES: dict[Severity, Role] = {"error": "error", "warning": "warning", "info": "muted"}
_MARKS = {"error": "✗ ", "warning": "! ", "info": "· "}


def sentence(finding: Finding) -> str:
    named = not finding.node or finding.node in finding.summary
    return finding.summary if named else f"{finding.node}: {finding.summary}"


def headline(finding: Finding) -> Line:
    return [cell(finding.severity, 8, _ROLES[finding.severity]), (sentence(finding), "")]


def digest(findings: Sequence[Finding], width: int, height: int) -> list[Line]:
    """As many findings as fit. The first is the likeliest cause, so it may take the others' room."""
    lines: list[Line] = []
    for position, finding in enumerate(findings[:height]):
        label = (_MARKS[finding.severity], _ROLES[finding.severity])
        rows = paragraph(flat(sentence(finding)), width, label=label)
        others = len(findings) - position - 1
        room = max(1, height - len(lines) - (others if position else min(others, height // 2)))
        rest = " ".join(row[1][0] for row in rows[room - 1 :])
        lines += rows if len(rows) <= room else [*rows[: room - 1], clip([rows[room - 1][0], (rest, "")], width)]
    return lines[:height]


def tally(findings: Sequence[Finding]) -> Line:
    counts = Counter(finding.severity for finding in findings)
    nouns: dict[Severity, str] = {"error": "error", "warning": "warning", "info": "note"}
    return joined([(plural(counts[kind], noun), _ROLES[kind])] for kind, noun in nouns.items() if counts[kind])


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


def first_of(findings: Sequence[Finding]) -> str:
    """The first finding as a sentence, and how many others there are."""
    return f"{sentence(findings[0])} (and {len(findings) - 1} more)" if len(findings) > 1 else sentence(findings[0])
