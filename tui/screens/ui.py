"""All that a view knows of the application."""

from collections.abc import Coroutine
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from textual.notifications import SeverityLevel
from textual.worker import Worker

from ...runner.runs.merged import Run
from ..state.screen_state import ScreenState
from ..state.work import Work
from .dialog import Dialog

T = TypeVar("T")


@dataclass(frozen=True)
class Selected:
    """What a key acts on, in the view where it was pressed. `runs` are the marked ones, or those of a sweep."""

    run: Run | None = None
    node: str | None = None
    attempt: int | None = None
    runs: tuple[Run, ...] = ()
    is_sweep: bool = False

    @property
    def all_runs(self) -> tuple[Run, ...]:
        return self.runs or ((self.run,) if self.run else ())


class Ui(Protocol):
    state: ScreenState

    def act(self, name: str, selected: Selected) -> None:
        """Open the view of that name, or start the action."""

    def tell(self, title: str, text: str = "", severity: SeverityLevel = "information", seconds: float = 0) -> None:
        """Show a notice for a few seconds."""

    def copy(self, text: str, what: str) -> None:
        """Put `text` on the clipboard, and say so."""

    async def ask(self, dialog: Dialog[T]) -> T | None:
        """Show `dialog`, and wait for its answer."""

    def spawn(self, title: str, work: Coroutine[Any, Any, None]) -> Worker[None]:
        """Run `work` in the background. Its failure becomes a dialog."""

    def working(self, title: str, subject: str = "") -> AbstractContextManager[Work]:
        """Show the progress of the spawned work that calls this, and let the user cancel it."""
