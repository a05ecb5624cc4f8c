"""Stops a launch at the first error that a check finds, and reports each other finding once."""

from collections.abc import Sequence

from ..errors import ChecksFailed
from ..findings import Finding, by_urgency, has_error
from ..reporting import Report


class Judge:
    """Call it with findings. `refusal` is the message for an error, which `force` lets pass."""

    def __init__(self, refusal: str, report: Report, force: bool) -> None:
        self._refusal, self._report, self._force = refusal, report, force
        self._told: set[Finding] = set()

    def __call__(self, findings: Sequence[Finding]) -> None:
        news = [finding for finding in by_urgency(findings) if finding not in self._told]
        self._told.update(news)
        if has_error(news) and not self._force:
            raise ChecksFailed(self._refusal, "Mend that, or pass --force to try anyway.", news)
        for finding in news:
            self._report(finding)
