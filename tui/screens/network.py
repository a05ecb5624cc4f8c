"""Every directed link between the nodes, tested from the nodes themselves."""

from typing import TYPE_CHECKING

from textual.app import ComposeResult

from ...runner.network.check import map_network, usual_port, with_unreachable
from ...runner.network.report import NetworkReport
from ..render import network
from ..render.line import BLANK, Line, paragraph
from ..widgets.lines import Page
from ..work import Work
from .findings import FindingKeys
from .looking import Looking

if TYPE_CHECKING:
    from ...runner.network.speed import SpeedReport


class NetworkView(Looking, FindingKeys):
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

    async def look(self, work: Work) -> None:
        cluster, measuring, self._measuring = self.deck.cluster, self._measuring, False
        await cluster.await_first_contact(timeout=3)
        names, online = list(cluster.nodes), [name for name, node in cluster.nodes.items() if node.online]
        if measuring and online:
            from ...runner.network.speed import measure_speed

            self._speed = await measure_speed(cluster, online, work.report, usual_port(cluster.config))
            self._report = with_unreachable(cluster, self._speed.network, names)
        else:
            self._speed = None
            self._report = await map_network(cluster, names)

    def draw(self) -> None:
        report = self._report
        count = f" · {sum(link.ok for link in report.links)}/{len(report.links)} links work" if report else ""
        self._page.set_title([(f"Network{count * bool(report and report.links)}", "")])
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
