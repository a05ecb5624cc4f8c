"""A run's whole log: search, filter, fold and save."""

import dataclasses
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from textual.app import ComposeResult

from ...runner.errors import UsageError
from ...runner.explain import is_error_line
from ...runner.reporting import Progress
from ...runner.runs.log_selection import Choice, parse_sources
from ...runner.text import plural
from ..widgets.bars import Prompt
from ..widgets.log import LogView
from .dialogs import Ask
from .ui import Selected
from .view import View


class LogKeys(View):
    """The keys of a view that holds a log."""

    LOG_KEYS = ("follow", "search", "next_match", "previous_match", "first_error", "only", "wrap", "fold", "save")

    def __init__(self) -> None:
        super().__init__()
        self.lines, self.prompt = LogView(self.state.pacer), Prompt()
        self._searched = ""

    def leave(self) -> None:
        super().leave()
        self._searched, self.lines.search = "", None
        self.lines.choose(Choice())
        self._cancel_search()

    def follow(self) -> None:
        run = self.run
        self.lines.attach(run, self.state.feed(run) if run else None)

    def action_follow(self) -> None:
        self.lines.toggle_follow()
        self.tick(True)

    def action_wrap(self) -> None:
        self.lines.wrap = not self.lines.wrap
        self.lines.repaint()

    def action_fold(self) -> None:
        self.lines.choose(dataclasses.replace(self.lines.choice, fold=not self.lines.choice.fold))

    def action_only(self) -> None:
        choice = self.lines.choice
        present = " ".join([*sorted(choice.nodes), *map(str, sorted(choice.ranks))])
        self.prompt.open("Nodes or ranks, as in: laptop 0 3", present, self._only)

    def _only(self, text: str) -> None:
        try:
            nodes, ranks = parse_sources(text, {seen.record.node for seen in self.run.reports} if self.run else ())
        except UsageError as error:
            self.ui.tell(error.message, error.fix, "warning")
        else:
            self.lines.choose(dataclasses.replace(self.lines.choice, nodes=nodes, ranks=ranks))

    def action_search(self) -> None:
        self.prompt.open("Search; capitals make it match case", self._searched, self._search)

    def _search(self, text: str) -> None:
        self._searched, self.lines.marked = text, None
        self.lines.search = re.compile(re.escape(text), re.IGNORECASE if text.islower() else 0) if text else None
        self.lines.repaint()
        if text:
            self.action_key("previous_match" if self.lines.top is None else "next_match")

    async def action_next_match(self) -> None:
        await self._match(1)

    async def action_previous_match(self) -> None:
        await self._match(-1)

    async def _match(self, direction: int) -> None:
        lines, backwards = self.lines, direction < 0
        if not lines.search:
            self.ui.tell(f"Press {self.state.keys.shown('search')} to search first")
            return
        end = len(lines.store) - 1 if backwards else 0
        start = lines.marked + direction if lines.marked is not None else end if lines.top is None else lines.top
        matches = lines.search.search
        if not await self._find(matches, start, backwards) and not await self._find(matches, end, backwards):
            self.ui.tell("No line matches", self._searched, "warning")

    async def action_first_error(self) -> None:
        if not await self._find(is_error_line, 0):
            self.ui.tell("No error is in these lines")

    def _cancel_search(self) -> None:
        for work in self.state.works:
            if work.subject == "search":
                work.cancel()

    async def _find(self, matches: Callable[[str], object], start: int, backwards: bool = False) -> bool:
        store = self.lines.store
        self._cancel_search()
        with self.ui.working("Searching", "search"):
            for index in store.search(matches, start, backwards):
                if store is not self.lines.store:
                    return True
                if index is not None:
                    self.lines.go_to(index)
                    return True
                await self.state.pacer.pause()
        return False

    async def action_save(self) -> None:
        run, store = self.run, self.lines.store
        question = Ask("Save the log", f"{plural(len(store), 'line')} to a new file:", f"{run.id}.log" if run else "")
        if not run or not (name := await self.ui.ask(question)):
            return
        path, count = Path(os.path.expanduser(name)).absolute(), len(store)
        if path.exists():
            raise UsageError(f"This file exists, and is left as it is: {path}", "Save under another name.")
        with self.ui.working("Saving the log") as work, path.open("x", encoding="utf-8") as file:
            for index in range(count):
                if index >= len(store):
                    break
                entry = store[index]
                stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time))
                copies = f"  (x{entry.copies})" if entry.copies > 1 else ""
                file.write(f"{stamp} {entry.node} {'-' if entry.rank is None else entry.rank}  {entry.text}{copies}\n")
                if index % 500 == 0:
                    work.report(Progress(str(path), index / count))
                    await self.state.pacer.pause()
        self.ui.tell(f"Saved {plural(count, 'line')}", str(path))


class LogsView(LogKeys):
    NAME = "Log"
    NEEDS_RUN = True
    KEYS = LogKeys.LOG_KEYS
    HINTS = ("back", "follow", "search", "first_error", "only", "wrap", "fold", "save", "next_match", "top")
    HIDDEN = ("network", "start_with")
    AUTO_FOCUS = "LogView"

    def body(self) -> ComposeResult:
        yield from (self.lines, self.prompt)

    def enter(self, selected: Selected) -> None:
        super().enter(selected)
        assert selected.run
        self.state.watch(selected.run.id)
        self.lines.choose(Choice(attempt=selected.attempt))

    def hints(self) -> Sequence[tuple[str, str]]:
        paused = self.lines.top is not None
        return [(name, "Follow" if name == "follow" and paused else label) for name, label in super().hints()]
