"""What all views share: the header, the progress of work, the key hints, and the keys that work everywhere."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.geometry import Size
from textual.screen import Screen

from ...runner.runs.merged import Run
from ..deck import ScreenState
from ..keys import ACTIONS, EVERYWHERE, bindings
from ..render import chrome
from ..render.header import header, run_badge
from ..widgets.bars import Bar
from ..widgets.lines import AROUND_DIALOG, FAR, Page
from ..widgets.log import LogView
from ..widgets.prompt import Prompt
from .dialogs import Confirm, Reading

if TYPE_CHECKING:
    from ..app import RankdeckApp


class View(Screen[None]):
    """A subclass lists its own `KEYS`, has an `action_NAME` for each, and fills `body` and `draw`.

    `HINTS` are the keys at the foot, most useful first.
    """

    BLANK = True
    KEYS: ClassVar[tuple[str, ...]] = ()
    HINTS: ClassVar[tuple[str, ...]] = ()
    HIDDEN: ClassVar[tuple[str, ...]] = ()
    NAME: ClassVar[str] = ""
    app: "RankdeckApp"

    def __init_subclass__(cls, **options: Any) -> None:
        cls.BINDINGS = bindings(*cls.KEYS, *EVERYWHERE)
        super().__init_subclass__(inherit_bindings=False, **options)

    def __init__(self) -> None:
        super().__init__()
        self._header, self._progress, self._hints = Bar("header"), Bar("progress"), Bar("hints")
        self._progress.display = False
        self._styled_for = self.app.theme
        self._drawn_for: Size | None = None

    @property
    def deck(self) -> ScreenState:
        return self.app.deck

    @property
    def run(self) -> Run | None:
        """The run that this view's keys act on."""
        return self.deck.run

    @property
    def launching(self) -> str | None:
        """The job that is being prepared, while there is no run at work to show."""
        launches = self.app.controls.launches()
        return launches[-1].subject if launches and not (self.run and self.run.live) else None

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def enter(self) -> None:
        """It is being opened, and forgets what it showed the last time."""
        for page in self.query(Page):
            page.rewind()
        self.set_focus(None)

    def leave(self) -> None:
        """It is being closed, and ends its work."""

    def draw(self) -> None:
        """Show the present state. Called when it changes, and once a second."""

    def follow(self) -> None:
        """Show what changes faster than that. Called ten times a second."""

    def compose(self) -> ComposeResult:
        yield self._header
        yield from self.body()
        yield self._progress
        yield self._hints

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        # Textual would apply the whole style sheet again.
        event.refresh_styles, self._styled_for = self._styled_for != self.app.theme, self.app.theme
        self.tick(True)

    def on_resize(self) -> None:
        if self._drawn_for != self.app.size:
            self.tick(True)

    def tick(self, changed: bool) -> None:
        if not self._hints.is_mounted:
            return
        width, works, deck = self.app.size.width - 2, self.app.works, self.deck
        if changed:
            self._drawn_for, run = self.app.size, self.run
            others = sum(other is not run for other in deck.live_runs)
            badge = run_badge(run, others, self.launching, time.time(), width)
            name, nodes = deck.cluster.config.name, deck.nodes.values()
            self._header.show([(header(name, nodes, badge, self.app.readonly, width), None)])
            self.draw()
            self._hints.show(chrome.hints(self._hinted(), self.app.keys, width))
        self.follow()
        self._progress.display = bool(works)
        if works:
            self._progress.show(chrome.progress(works[-1], self.app.keys, time.monotonic(), width))

    def hints(self) -> Sequence[tuple[str, str]]:
        """Each hint's action and label."""
        return [(name, ACTIONS[name].label) for name in self.HINTS]

    def _hinted(self) -> list[tuple[str, str]]:
        return [hint for hint in self.hints() if not (self.app.readonly and ACTIONS[hint[0]].changes)]

    def available(self) -> list[str]:
        return [*self.KEYS, *(name for name in EVERYWHERE if name not in self.HIDDEN)]

    def offered(self) -> list[str]:
        return [name for name in self.available() if not (self.app.readonly and ACTIONS[name].changes)]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Lets two actions share a key, where they are never offered together, and leaves a prompt its keys."""
        return action != "key" or (parameters[0] in self.available() and not isinstance(self.focused, Prompt))

    def action_key(self, name: str) -> None:
        """Every key, click on a hint and command of the palette comes through here."""
        if self.app.readonly and ACTIONS[name].changes:
            self.app.tell(f"{ACTIONS[name].label} is disabled", "The screen was opened with --readonly.", "warning")
        elif name in self.available() and (work := getattr(self, f"action_{name}")()):
            self.app.spawn(ACTIONS[name].label, work)

    async def action_start(self) -> None:
        await self.app.controls.start()

    async def action_stop(self) -> None:
        await self.app.controls.stop(self.run, now=False)

    async def action_kill(self) -> None:
        await self.app.controls.stop(self.run, now=True)

    async def action_restart(self) -> None:
        await self.app.controls.restart(self.run)

    def action_next_run(self) -> None:
        if ids := [run.id for run in self.deck.live_runs]:
            shown = self.deck.run
            self.deck.watch(ids[(ids.index(shown.id) + 1) % len(ids) if shown and shown.id in ids else 0])
            self.app.tick()

    # The views import this module, and each is loaded only when it is first wanted.
    def action_run(self) -> None:
        from .run import RunView

        if run := self._needed_run():
            self.deck.watch(run.id)
            self.app.show(RunView)

    def action_logs(self) -> None:
        from .logs import LogsView

        if run := self._needed_run():
            self.deck.watch(run.id)
            self.app.show(LogsView)

    def action_stacks(self) -> None:
        from .stacks import StacksView

        if run := self._needed_run():
            self.app.show(StacksView).of = run

    async def action_tensorboard(self) -> None:
        from ..tensorboard import open_tensorboard

        if run := self._needed_run():
            await open_tensorboard(self.app, run)

    def action_runs(self) -> None:
        from .runs import RunsView

        self.app.show(RunsView)

    def action_findings(self) -> None:
        from .findings import FindingsView

        self.app.show(FindingsView)

    def action_network(self) -> None:
        from .network import NetworkView

        self.app.show(NetworkView)

    def action_doctor(self) -> None:
        from .doctor import DoctorView

        self.app.show(DoctorView)

    async def action_add(self) -> None:
        from .add_node import add_node

        await add_node(self.app)

    def _needed_run(self) -> Run | None:
        if not self.run:
            self.app.tell("There is no run yet", f"Press {self.app.keys.shown('start')} to start one.")
        return self.run

    def _move(self, lines: int) -> None:
        if isinstance(self.focused, Page | LogView):
            self.focused.action_move(lines)

    def action_down(self) -> None:
        self._move(1)

    def action_up(self) -> None:
        self._move(-1)

    def action_top(self) -> None:
        self._move(-FAR)

    def action_bottom(self) -> None:
        self._move(FAR)

    def action_back(self) -> None:
        if self.app.screen is self:
            self.app.pop_screen()

    def action_palette(self) -> None:
        self.app.action_command_palette()

    def action_help(self) -> None:
        own = [name for name in self.offered() if name in self.KEYS]
        shared = [name for name in self.offered() if name not in own]
        keys, height = self.app.keys, self.app.size.height - AROUND_DIALOG
        self.app.push_screen(
            Reading("Keys", lambda width: chrome.key_list(self.NAME, own, shared, keys, width, height))
        )

    async def action_cancel(self) -> None:
        if self.app.works:
            self.app.tell(f"Cancelled: {self.app.works[-1].title}")
            self.app.works[-1].cancel()
        else:
            await self.app.action_quit()

    async def action_quit(self) -> None:
        question = Confirm("Quit?", "A launch is not complete, and would be cancelled.", "Quit")
        if not self.app.controls.launches() or await self.app.ask(question):
            await self.app.action_quit()
