"""The one shape in which rankdeck reports a fault."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]
_URGENCY = {"error": 0, "warning": 1, "info": 2}


@dataclass(frozen=True)
class Finding:
    """The fields are the documented JSON; `node` is None where no single node is to blame."""

    id: str
    severity: Severity
    node: str | None
    summary: str
    evidence: str = ""
    fix: str = ""


def by_urgency(findings: Iterable[Finding]) -> list[Finding]:
    """Errors first and no repeats; equally urgent findings keep their order."""
    return sorted(dict.fromkeys(findings), key=lambda finding: _URGENCY[finding.severity])


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
