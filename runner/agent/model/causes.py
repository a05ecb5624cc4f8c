"""The keeper's own quick reading of why an attempt failed. The operator's doctor reads the same incidents in full."""

import re

from .record import Incident, Record

QUICK_FAILURE = 60.0
"""Seconds after its start within which an attempt counts as having failed at once."""
MAX_REPEATS = 5
"""The same failure this many times in a row, each soon after its start, ends the run."""
_PEER_GONE = re.compile(r"(?s)(?=.*(?:gloo|NCCL|c10d|TCPStore)).*(?:by (?:remote )?peer|Broken pipe|[Tt]imed? ?out)")


def first_cause(record: Record) -> Incident | None:
    """The incident that made the last attempt fail. None if all that is known is that ranks lost their peers."""
    fatal = [incident for incident in record.incidents if incident.fatal and incident.attempt == record.attempt]
    own = [incident for incident in fatal if not _PEER_GONE.match(incident.text)]
    return min(own, key=lambda incident: incident.time, default=None)


def immediate_error(record: Record) -> str:
    """The error of a run that failed soon after each start. Empty for any other run."""
    lasted = max(((attempt.ended or record.updated) - attempt.started for attempt in record.attempts), default=0)
    error = _own_error(first_cause(record)).replace(record.run, "RUN")
    return error[:200] if record.outcome == "failed" and lasted < QUICK_FAILURE else ""


def _own_error(cause: Incident | None) -> str:
    """The error's text if the run itself caused it. Empty for a lost node or a kill, which may not happen again."""
    return cause.text if cause and not cause.witnesses and not re.search("SIGKILL|SIGTERM", cause.text) else ""


def likeness(error: str) -> str:
    """`error` without its ranks, sizes and addresses, which differ from one time to the next."""
    return re.sub(r"\d+", "", error)


class Repeats:
    def __init__(self) -> None:
        self._likeness, self._count = "", 0

    def hopeless(self, cause: Incident | None, quick: bool) -> bool:
        """Whether the same error has ended too many attempts in a row. Call it once for each failed attempt."""
        alike = likeness(_own_error(cause)) if quick else ""
        self._likeness, self._count = alike, self._count + 1 if alike == self._likeness else 1
        return bool(alike) and self._count >= MAX_REPEATS
