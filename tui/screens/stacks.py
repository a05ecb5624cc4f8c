"""Where every rank is in its Python code. Equal stacks are shown once, and the odd one first."""

import itertools
from collections.abc import Sequence

from textual.app import ComposeResult

from ...runner.runs.debugging import StackGroup, stacks
from ...runner.runs.merged import Run
from ..render.line import BLANK, Line, paragraph
from ..state.work import Work
from ..widgets.lines import Page
from .loading import LoadingView
from .ui import Selected


class StacksView(LoadingView):
    NAME = "Stacks"
    NEEDS_RUN = True
    DOING = "Asking the ranks"
    KEYS = ("again", "copy")
    HINTS = ("back", "again", "copy", "logs", "restart", "kill")

    _opened_for: Run

    def __init__(self) -> None:
        super().__init__()
        self._groups: Sequence[StackGroup] = ()
        self._page = Page("stacks", "panel")

    @property
    def run(self) -> Run:
        return self.state.run_by_id(self._opened_for.id) or self._opened_for

    def body(self) -> ComposeResult:
        yield self._page

    def enter(self, selected: Selected) -> None:
        super().enter(selected)
        assert selected.run
        self._opened_for = selected.run

    def leave(self) -> None:
        super().leave()
        self._groups = ()

    async def load(self, work: Work) -> None:
        self._groups = ()
        self._groups = await stacks(self.state.cluster, self.run)

    def draw(self) -> None:
        self._page.set_title([(f"Stacks · {self.run.job} · innermost call last", "")])
        self._page.show(lambda width: self._lines(width) or paragraph(self.pending(), width, "muted"))

    def _lines(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for group in self._groups:
            odd = len(group.ranks) < len(self._groups[-1].ranks)
            title = f"{_members(group)} · the odd one out" if odd else _members(group)
            lines += paragraph(title, width, "warning" if odd else "key")
            lines += [*paragraph(group.stack, width, label=("  ", "")), BLANK]
        return lines

    def action_copy(self) -> None:
        self.ui.copy("\n\n".join(f"{_members(group)}\n{group.stack}" for group in self._groups), "text")


def _members(group: StackGroup) -> str:
    by_node = itertools.groupby(group.ranks, key=lambda member: member[1])
    places = [f"{', '.join(str(rank) for rank, _ in ranks)} on {node}" for node, ranks in by_node]
    more = f"; … ({len(group.ranks)} in all)" if len(places) > 8 else ""
    return f"{'Ranks' if len(group.ranks) > 1 else 'Rank'} {'; '.join(places[:8])}{more}"
