"""The keeper's own quick reading of why an attempt failed. The operator's doctor reads the same incidents in full."""

import re

from ..record import Incident, Record

MAX_REPEATS = 5
"""The same failure this many times in a row, each soon after its start, ends the run."""
_PEER_GONE = re.compile(r"(?s)(?=.*(?:gloo|NCCL|c10d|TCPStore)).*(?:by (?:remote )?peer|Broken pipe|[Tt]imed? ?out)")


def first_cause(record: Record) -> Incident | None:
    """Of the last attempt. None where all that is known is that ranks lost their peers."""
    fatal = [incident for incident in record.incidents if incident.fatal and incident.attempt == record.attempt]
    own = [incident for incident in fatal if not _PEER_GONE.match(incident.text)]
    return min(own, key=lambda incident: incident.time, default=None)


class Repeats:
    def __init__(self) -> None:
        self._likeness, self._count = "", 0

    def hopeless(self, cause: Incident | None, quick: bool) -> bool:
        """Call once for each failed attempt. A lost node or a kill comes from outside, and may not come again."""
        counts = cause and quick and not cause.witnesses and not re.search("SIGKILL|SIGTERM", cause.text)
        # Ranks, sizes and addresses differ from one time to the next.
        likeness = re.sub(r"\d+", "", cause.text) if cause and counts else ""
        self._likeness, self._count = likeness, self._count + 1 if likeness == self._likeness else 1
        return bool(likeness) and self._count >= MAX_REPEATS
