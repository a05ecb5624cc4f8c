"""Every directed link between the nodes, tested from the nodes themselves."""

from textual.app import ComposeResult

from ...runner.network.report import NetworkReport
from ...runner.network.speed import SpeedReport, check_all_links
from ..render import network
from ..render.line import BLANK, Line, paragraph
from ..state.work import Work
from ..widgets.lines import Page
from .findings import FindingKeys
from .loading import LoadingView


class NetworkView(LoadingView, FindingKeys):
    NAME = "Network"
    DOING = "Testing the links"
    KEYS = ("again", "speed", "copy", "next_pane")
    HINTS = ("back", "again", "speed", "copy", "next_pane", "doctor")

    def __init__(self) -> None:
        super().__init__()
        self._page = Page("links", "panel")
        self._report: NetworkReport | None = None
        self._speed: SpeedReport | None = None
        self._measuring = False

    def body(self) -> ComposeResult:
        yield from (self._page, self.findings)

    def leave(self) -> None:
        super().leave()
        self._report = self._speed = None

    def action_speed(self) -> None:
        if not self.busy:
            self._measuring = True
            self.action_key("again")

    async def load(self, work: Work) -> None:
        measure, self._measuring = self._measuring, False
        self._report, self._speed = await check_all_links(self.state.cluster, work.report, measure)

    def draw(self) -> None:
        report = self._report
        links = report.links if report else ()
        title = f"Network · {sum(link.ok for link in links)}/{len(links)} links work" if links else "Network"
        self._page.set_title([(title, "")])
        self._page.show(self._lines)
        self.findings.display = bool(report and report.findings)
        self.findings.show(report.findings if report else (), "")
        fitted = min(len(self._lines(self.app.size.width - 4)) + 2, self.app.size.height // 2 - 1)
        self._page.styles.height = fitted if self.findings.display else "1fr"

    def _lines(self, width: int) -> list[Line]:
        if not (report := self._report) or self.failure:
            return paragraph(self.pending(), width, "muted")
        lines = network.matrix(report, width) if report.links else [[("One node has no links.", "muted")]]
        speed = [*network.collective(self._speed, width), BLANK] if self._speed else []
        return [*lines, BLANK, *speed, *network.addresses(report)]
