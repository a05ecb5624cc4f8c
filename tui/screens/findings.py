"""Everything that is wrong now, each with what was seen and its fix."""

from textual.app import ComposeResult

from ..widgets.findings import FindingList
from .view import View


class FindingKeys(View):
    """The keys of a view that lists findings."""

    def __init__(self) -> None:
        super().__init__()
        self.findings = FindingList()

    def action_copy(self) -> None:
        self.ui.copy(finding.fix if (finding := self.findings.selected) else "", "fix")

    def action_next_pane(self) -> None:
        self.focus_next()


class FindingsView(FindingKeys):
    NAME = "Findings"
    KEYS = ("copy", "next_pane")
    HINTS = ("back", "copy", "next_pane", "doctor", "logs", "stacks")

    def body(self) -> ComposeResult:
        yield self.findings

    def draw(self) -> None:
        self.findings.show(self.state.findings, f"None. {self.state.keys.shown('doctor')} runs the doctor.")
