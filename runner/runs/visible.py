"""Which runs, and which of their logs, an open screen can show."""

from ..nodes.cluster import Cluster
from .merged import Run, runs


def launched_runs(cluster: Cluster) -> list[Run]:
    """All runs but those that are only being prepared, which may yet come to nothing."""
    return [run for run in runs(cluster) if any(seen.record.launched or seen.record.queued for seen in run.reports)]


def gained_logs(before: Run, now: Run) -> bool:
    """Whether a part of the run's log can be read that could not before, as when a node is back."""
    return bool(_readable_logs(now) - _readable_logs(before))


def _readable_logs(run: Run) -> set[str]:
    return {seen.record.folder for seen in run.reports if seen.reachable and seen.record.launched}
