"""The screen: connects the cluster to the views, and runs their work in the background."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rich.style import Style
from textual import events
from textual.app import App, SuspendNotSupported, SystemCommand
from textual.await_complete import AwaitComplete
from textual.filter import LineFilter
from textual.notifications import SeverityLevel
from textual.screen import Screen
from textual.worker import Worker, get_current_worker

from ..runner.config import Config
from ..runner.errors import RankdeckError
from ..runner.nodes.cluster import Cluster
from ..runner.text import printable
from . import look
from .config_watch import ConfigWatch
from .controls import Controls
from .deck import ScreenState
from .keys import ACTIONS, KeyMap
from .screens.dialogs import Dialog, DialogPrompter, Problem
from .screens.main import MainView
from .screens.view import View
from .work import Work, explained

T = TypeVar("T")
V = TypeVar("V", bound=View)
TICK = 0.1


class RankdeckApp(App[None]):
    TITLE = "rankdeck"
    CSS_PATH = "app.tcss"

    def __init__(
        self, config: Config, *, readonly: bool = False, start_job: str | None = None, cluster: Cluster | None = None
    ) -> None:
        """`cluster` stands in for the connections that `config` describes."""
        self._ascii = [] if look.locale_is_utf8() else [look.AsciiFilter()]
        super().__init__(ansi_color=True if os.environ.get("NO_COLOR") else None)
        self.readonly = readonly
        self.prompter = DialogPrompter(self)
        self.deck = ScreenState(cluster or Cluster(config, self.prompter), self.spawn)
        self.controls = Controls(self)
        self.config_watch = ConfigWatch(self)
        self.keys = KeyMap({})
        self.works: list[Work] = []
        self.tensorboards: dict[str, str | None] = {}
        """The address of each run's TensorBoard; None while it starts."""
        self._start_job = start_job
        self._connections = contextlib.AsyncExitStack()
        self._roles: dict[str, dict[str, Style]] = {}
        self._away = False
        self.animation_level = "none"
        self.register_theme(look.DARK)
        self.register_theme(look.LIGHT)
        theme = look.preferred_theme(self.console.color_system)
        self.theme = theme if theme in self.available_themes else look.DARK.name
        # Textual takes the name from TEXTUAL_THEME before these two are known, and so sees no change.
        self.mutate_reactive(App.theme)
        self._first_theme = self.theme

    @property
    def roles(self) -> dict[str, Style]:
        if self.theme not in self._roles:
            self._roles[self.theme] = look.role_styles(self.get_css_variables())
        return self._roles[self.theme]

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._ascii]

    def get_default_screen(self) -> Screen[None]:
        return MainView()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        if isinstance(screen, View):
            for name in screen.offered():
                if name not in ("up", "down", "palette", "cancel"):
                    text = f"{ACTIONS[name].help} ({self.keys.shown(name)})"
                    yield SystemCommand(ACTIONS[name].label, text, lambda name=name: screen.action_key(name))
        yield SystemCommand("Theme", "Choose a light or a dark theme", self.action_change_theme)

    async def on_load(self) -> None:
        self._connections.enter_context(self.deck.cluster.listening(self.deck.note_change))
        self._connections.callback(self.deck.close)
        await self._connections.enter_async_context(self.deck.cluster)
        self.deck.refresh()

    def on_mount(self) -> None:
        self.use_keys(self.deck.cluster.config)
        self.set_interval(TICK, self.tick)
        self.spawn("Watching cluster.toml", self.config_watch.run())
        self.spawn("Checking ports", self._check_ports())
        if self._start_job:
            self.spawn("Start", self.controls.start(self._start_job))

    async def on_unmount(self) -> None:
        if self.theme != self._first_theme:
            look.remember_theme(self.theme)
        await self._connections.aclose()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.MouseDown | events.MouseScrollDown | events.MouseScrollUp):
            self.deck.pacer.key_pressed()
        await super().on_event(event)
        if isinstance(event, events.Key):
            # Lets the key's worker open its dialog, which a key typed ahead is meant for.
            for _ in range(3):
                await asyncio.sleep(0)

    async def action_quit(self) -> None:
        """A stop gets the time to be sent, and a cancelled launch to withdraw from its nodes."""
        await asyncio.sleep(TICK * bool(self.works))
        for work in self.works:
            work.cancel()
        for _ in range(50):
            if self.works:
                await asyncio.sleep(TICK)
        self.exit()

    def tick(self) -> None:
        if self._away:
            return
        changed = self.deck.refresh()
        for notice in self.deck.take_notices():
            self.tell(*notice)
            self.bell()
        if view := self.view:
            view.tick(changed)

    @property
    def view(self) -> View | None:
        """The view in sight, which may be under a dialog."""
        return next((screen for screen in reversed(self.screen_stack) if isinstance(screen, View)), None)

    def show(self, kind: type[V]) -> V:
        """There is one view of each kind, as building one takes longer than a key may."""
        if not self.is_screen_installed(kind.NAME):
            self.install_screen(kind(), kind.NAME)
        view = self.get_screen(kind.NAME, kind)
        while view in self.screen_stack:
            self.pop_screen()
        view.enter()
        self.push_screen(view)
        return view

    def pop_screen(self) -> AwaitComplete:
        if isinstance(self.screen, View):
            self.screen.leave()
        return super().pop_screen()

    def use_keys(self, config: Config) -> None:
        self.keys = KeyMap(config.keys)
        self.set_keymap(self.keys.changed)
        for problem in self.keys.problems:
            self.tell("[keys] in cluster.toml", problem, "warning")

    def tell(self, title: str, text: str = "", severity: SeverityLevel = "information", seconds: float = 0) -> None:
        title, text = printable(title), printable(text)
        if not text:
            title, text = "", title
        seconds = seconds or (4 if severity == "information" else 8)
        self.notify(text, title=title, severity=severity, timeout=seconds, markup=False)

    def copy(self, text: str, what: str) -> None:
        """The terminal sets the clipboard (OSC 52), so this works over SSH too."""
        if text:
            self.copy_to_clipboard(printable(text))
        self.tell(f"Copied the {what}" if text else f"There is no {what} to copy")

    async def ask(self, dialog: Dialog[T]) -> T | None:
        self.push_screen(dialog)
        return await dialog.answer

    def spawn(self, title: str, work: Coroutine[Any, Any, None]) -> Worker[None]:
        """Run `work` in the background. Its failure becomes a dialog."""

        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self.bell()
                await self.ask(Problem(title, explained(error)))

        return self.run_worker(guarded, name=title)

    @contextlib.contextmanager
    def working(self, title: str, subject: str = "") -> Iterator[Work]:
        """Show the progress of the calling worker, and let the user cancel it."""
        work = Work(title, subject, worker=get_current_worker())
        self.works.append(work)
        self.deck.redraw_soon()
        try:
            yield work
        finally:
            self.works.remove(work)
            self.deck.redraw_soon()

    async def _check_ports(self) -> None:
        # Not at once: the first picture comes first.
        await self.deck.cluster.await_first_contact(timeout=3 + len(self.deck.nodes) / 5)
        await asyncio.sleep(TICK * 3)
        from ..runner.network.port_monitor import PortMonitor

        self.deck.ports = PortMonitor(self.deck.cluster)
        await self.deck.ports.run()

    async def hand_over(self, argv: Sequence[str], greeting: str) -> int:
        """Give the terminal to a program until it ends. The nodes stay connected meanwhile."""
        outcome: int | OSError = 0
        try:
            # Nothing may be drawn meanwhile, and `suspend` does not resume after an exception.
            with self.batch_update(), self._absent(), self.suspend():
                try:
                    print(printable(greeting), file=sys.__stdout__, flush=True)
                    outcome = await (await asyncio.create_subprocess_exec(*argv)).wait()
                except OSError as error:
                    outcome = error
        except SuspendNotSupported:
            raise RankdeckError("This terminal cannot be handed to a shell.") from None
        self.refresh(layout=True)
        if isinstance(outcome, OSError):
            raise RankdeckError(f"`{argv[0]}` did not start: {outcome.strerror}.", f"Install {argv[0]} here.")
        return outcome

    @contextlib.contextmanager
    def _absent(self) -> Iterator[None]:
        # Ctrl-C is meant for the program. A handler, unlike SIG_IGN, is not inherited.
        handler: Callable[..., Any] | int | None = signal.signal(signal.SIGINT, lambda *_: None)
        self._away = True
        try:
            yield
        finally:
            self._away = False
            signal.signal(signal.SIGINT, handler)


def open_screen(config: Config, *, readonly: bool = False, start_job: str | None = None) -> None:
    """Show the screen until the user quits. With `start_job`, that job is launched at once."""
    app = RankdeckApp(config, readonly=readonly, start_job=start_job)
    # What the imports made is never garbage, and a full collection through it would delay a key.
    gc.freeze()
    app.run()
    if app.return_code:
        sys.exit(app.return_code)
    for run in (run for run in app.deck.live_runs if run.state != "stopping"):
        print(printable(f"{run.job} goes on training. `rankdeck stop {run.id}` stops it."), file=sys.stderr)
