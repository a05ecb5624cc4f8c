"""Work that takes a while: what it is doing now, and what it has reported so far."""

import traceback
from dataclasses import dataclass, field

from textual.worker import Worker

from ...runner.errors import RankdeckError
from ...runner.findings import Finding
from ...runner.reporting import Progress


@dataclass(eq=False)
class Work:
    """One piece of work in progress.

    `subject` is what it acts on, such as a job's name. `report` is the runner's `Report`.
    """

    title: str
    subject: str = ""
    progress: Progress | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    worker: Worker[None] | None = None
    is_launch: bool = False

    def report(self, news: str | Progress | Finding) -> None:
        if isinstance(news, Finding):
            self.findings.append(news)
        elif isinstance(news, Progress):
            self.progress = news
        else:
            self.notes.append(news)
            self.progress = Progress(news)

    def cancel(self) -> None:
        if self.worker and not self.worker.is_cancelled:
            self.worker.cancel()


def explained(error: Exception) -> RankdeckError:
    """Turn any exception into an error to show, so that a bug is reported and does not close the screen."""
    if isinstance(error, RankdeckError):
        return error
    if isinstance(error, OSError):
        return RankdeckError(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    return RankdeckError(
        "This is a bug in rankdeck. Runs are not affected; please report it with these lines.",
        "".join(traceback.format_exception(error)),
    )
