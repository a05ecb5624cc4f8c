"""All that an action knows of the application."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from ...runner.config import Config
from ..screens.ui import Ui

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
