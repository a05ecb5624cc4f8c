"""A view that has to ask the nodes before it can show anything."""

from ...runner.errors import RankdeckError
from ..state.work import Work
from .ui import Selected
from .view import View


class LoadingView(View):
    """`load` runs when the view opens, and again on request. Leaving the view cancels it."""

    DOING = ""

    def __init__(self) -> None:
        super().__init__()
        self.work: Work | None = None
        self.failure: RankdeckError | None = None

    async def load(self, work: Work) -> None:
        raise NotImplementedError

    @property
    def busy(self) -> bool:
        return self.work in self.state.works

    def pending(self) -> str:
        """Why there is nothing to show."""
        if self.failure:
            return f"{self.failure.message}\n{self.failure.fix}"
        again = f"Cancelled. {self.state.keys.shown('again')} looks again."
        return again if self.work and not self.busy else f"{self.DOING}…"

    def enter(self, selected: Selected) -> None:
        super().enter(selected)
        self.call_later(self.action_key, "again")

    def leave(self) -> None:
        super().leave()
        self.stop_loading()

    def stop_loading(self) -> None:
        if self.work:
            self.work.cancel()
        self.work = self.failure = None

    async def action_again(self) -> None:
        if self.busy:
            return
        self.failure = None
        try:
            with self.ui.working(self.DOING) as self.work:
                await self.load(self.work)
        except RankdeckError as error:
            self.failure = error
