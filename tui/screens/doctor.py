"""The doctor's verdict: findings, what passed, and how the nodes differ."""

from textual.app import ComposeResult

from ...runner.doctor.drift import ODD_MARK
from ...runner.doctor.examine import Examination, examine
from ..render.line import BLANK, UNKNOWN, Line, Span, paragraph, table
from ..state.work import Work
from ..widgets.lines import Page
from .findings import FindingKeys
from .loading import LoadingView

_ROOMY_FROM = 50


class DoctorView(LoadingView, FindingKeys):
    NAME = "Doctor"
    DOING = "Checking the cluster"
    KEYS = ("copy", "again", "next_pane")
    HINTS = ("back", "copy", "again", "next_pane", "network", "start")

    def __init__(self) -> None:
        super().__init__()
        self._drift = Page("drift", "panel")
        self._result: Examination | None = None

    def body(self) -> ComposeResult:
        yield from (self.findings, self._drift)

    def leave(self) -> None:
        super().leave()
        self._result = None

    async def load(self, work: Work) -> None:
        self._result = None
        cluster = self.state.cluster
        chosen = [node for node in cluster.config.nodes if node not in self.state.left_out]
        self._result = await examine(cluster, None, work.report, chosen if self.state.left_out else None)
        self.state.doctor_findings, self.state.launch_findings = list(self._result.findings), []

    def draw(self) -> None:
        result = self._result
        self.findings.show(result.findings if result else (), "No fault found." if result else self.pending())
        self.set_class(not (result and result.findings), "no-findings")
        self.set_class(self.app.size.height >= _ROOMY_FROM, "roomy")
        odd: Line = [(f"{ODD_MARK} the odd one out", "warning")] if result and result.drift.has_odd else []
        self._drift.set_title([("Nodes side by side", "")], odd)
        self._drift.show(lambda width: _comparison(result, width) if result else [])


def _comparison(result: Examination, width: int) -> list[Line]:
    def marked(text: str) -> Span:
        return UNKNOWN if text == "-" else text, "warning" if text.endswith(ODD_MARK) else ""

    heading, *rows = result.drift.cells()
    lines = table(heading, [[(label, "muted"), *map(marked, values)] for label, *values in rows]) if rows else []
    passed = [row for text in result.passed for row in paragraph(text, width, label=("✓ ok  ", "good"))]
    return [*passed, BLANK, *lines] if passed and lines else [*passed, *lines]
