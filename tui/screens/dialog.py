"""The base of every dialog: a small window over the view, which ends with an answer."""

import asyncio
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from ..keys import bindings
from ..widgets.bars import Bar
from ..widgets.lines import Page
from ..widgets.painted import Painted

T = TypeVar("T")


class Dialog(ModalScreen[None], Generic[T]):
    """A window that waits for an answer.

    `buttons` are a key, a label and an action. Escape answers None, as does being closed from outside.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,ctrl+c", "answer(None)", priority=True),
        *bindings("down", "up"),
    ]

    def __init__(self, title: str, buttons: Sequence[tuple[str, str, str]], kind: str = "") -> None:
        super().__init__(classes=kind)
        self._heading, self._buttons = title, buttons
        self.answer: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        with Painted(id="dialog") as frame:
            frame.set_title([(self._heading, "")])
            yield from self.body()
            yield (bar := Bar("buttons"))
        bar.show([([(key, "key"), (f" {label}   ", "")], action) for key, label, action in self._buttons])

    def action_answer(self, answer: T | None) -> None:
        if self.app.screen is self:
            self.app.pop_screen()
            self._finish(answer)

    def on_unmount(self) -> None:
        self._finish(None)

    def _finish(self, answer: T | None) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)

    def action_key(self, name: str) -> None:
        if isinstance(self.focused, Page):
            self.focused.action_move(1 if name == "down" else -1)
