"""A view that has to ask the nodes before it can show anything."""

from ...runner.errors import RankdeckError
from ..work import Work
from .view import View


class Looking(View):
    """`look` runs when the view opens, and again on request. Leaving the view cancels it."""

    DOING = ""

    def __init__(self) -> None:
        super().__init__()
        self.work: Work | None = None
        self.failure: RankdeckError | None = None

    async def look(self, work: Work) -> None:
        raise NotImplementedError

    @property
    def busy(self) -> bool:
        return self.work in self.app.works

    def pending(self) -> str:
        """Why there is nothing to show."""
        if self.failure:
            return f"{self.failure.message}\n{self.failure.fix}"
        again = f"Cancelled. {self.app.keys.shown('again')} looks again."
        return again if self.work and not self.busy else f"{self.DOING}…"

    def enter(self) -> None:
        super().enter()
        self.call_later(self.action_key, "again")

    def leave(self) -> None:
        super().leave()
        self.stop_looking()

    def stop_looking(self) -> None:
        if self.work:
            self.work.cancel()
        self.work = self.failure = None

    async def action_again(self) -> None:
        if self.busy:
            return
        self.failure = None
        try:
            with self.app.working(self.DOING) as self.work:
                await self.look(self.work)
        except RankdeckError as error:
            self.failure = error
