"""All that an action knows of the application, and the keys that cancel work and close the screen."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from ...runner.config import Config
from ..screens.dialogs import Confirm
from ..screens.ui import Selected, Ui

T = TypeVar("T")


class ActionUi(Ui, Protocol):
    def bell(self) -> None: ...

    def copy_to_clipboard(self, text: str) -> None: ...

    def use_keys(self, config: Config) -> None:
        """Bind the keys as the config's `[keys]` table says."""

    async def hand_over(self, argv: Sequence[str], greeting: str) -> int:
        """Give the terminal to a program until it ends. Returns its exit status."""

    async def step_aside(self, work: Callable[[], Awaitable[T]]) -> T:
        """Leave the terminal to `work` until it ends."""

    async def action_quit(self) -> None:
        """Cancel the work in progress, and close the screen."""


async def cancel_work(ui: ActionUi, selected: Selected) -> None:
    """Cancel the newest work in progress. With none, quit."""
    if works := ui.state.works:
        ui.tell(f"Cancelled: {works[-1].title}")
        works[-1].cancel()
    else:
        await ui.action_quit()


async def quit_screen(ui: ActionUi, selected: Selected) -> None:
    question = Confirm("Quit?", "A launch is not complete, and would be cancelled.", "Quit")
    if not ui.state.launches or await ui.ask(question):
        await ui.action_quit()
