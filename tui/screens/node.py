"""One node, in tabs."""

import contextlib
import time
from collections.abc import Sequence

from textual import events
from textual.app import ComposeResult
from textual.worker import Worker

from ...runner.agent.machine import busiest
from ...runner.agent.network.facts import NetworkFacts
from ...runner.doctor.drift import Drift
from ...runner.doctor.examine import NodeFacts, compare_environment
from ...runner.network.speed import node_network, training_address
from ...runner.nodes.link import NodeDown
from ...runner.nodes.snapshot import NodeState
from ...runner.runs.log_selection import Choice
from ..keys import ACTIONS
from ..render import network
from ..render import node as node_text
from ..render.charts import node_charts
from ..render.grid import node_state
from ..render.line import Line, joined, paragraph
from ..render.units import milliseconds
from ..state.work import Work
from ..widgets.bars import Bar
from ..widgets.lines import Page
from ..widgets.plots import Plots
from .findings import FindingKeys
from .loading import LoadingView
from .logs import LogKeys
from .ui import Selected

TABS = ("Overview", "Processes", "Network", "Environment", "Findings", "Log")
_TAB_KEYS = {
    "Network": ("again",),
    "Environment": ("again",),
    "Findings": ("copy",),
    "Log": ("follow", "search", "first_error", "wrap", "save", "next_match", "previous_match", "fold"),
}
_ALL_PLOTS_FROM = 46


class NodeView(LoadingView, FindingKeys, LogKeys):
    NAME = "Node"
    DOING = "Asking the node"
    KEYS = ("next_tab", "previous_tab", "shell", "reconnect", "again", "copy", *_TAB_KEYS["Log"])
    AUTO_FOCUS = "#page"

    def __init__(self) -> None:
        super().__init__()
        self._node, self._tab = "", TABS[0]
        self._tabs, self._page = Bar("tabs"), Page("page", "panel")
        self._plots = Plots()
        self._network: NetworkFacts | None = None
        self._environment: tuple[NodeFacts, Drift] | None = None
        self._busiest: list[busiest.BusyProcess] | None = None
        self._watching: Worker[None] | None = None
        self.findings.display = self.lines.display = False

    def enter(self, selected: Selected) -> None:
        super().enter(selected)
        assert selected.node
        self._node, self._tab = selected.node, TABS[0]
        self._network = self._environment = None
        self._plots.clear()

    @property
    def selected(self) -> Selected:
        return Selected(self.run, self._node)

    def body(self) -> ComposeResult:
        yield from (self._tabs, self._page, self._plots, self.findings, self.lines, self.prompt)

    def available(self) -> list[str]:
        own = _TAB_KEYS.get(self._tab, ())
        elsewhere = {name for names in _TAB_KEYS.values() for name in names if name not in own}
        return [
            name for name in super().available() if name not in elsewhere and (name, self._tab) != ("network", "Log")
        ]

    def hints(self) -> Sequence[tuple[str, str]]:
        names = ("back", "next_tab", *_TAB_KEYS.get(self._tab, ()), "shell", "reconnect", "doctor")
        return [(name, ACTIONS[name].label) for name in names]

    async def load(self, work: Work) -> None:
        if self._tab == "Network":
            self._network = await node_network(self.state.cluster, self._node)
        elif self._tab == "Environment":
            self._environment = await compare_environment(self.state.cluster, self._node)

    async def _watch_processes(self) -> None:
        with contextlib.suppress(NodeDown):
            async with contextlib.aclosing(self.state.cluster.agent(self._node).stream(busiest.watch)) as lists:
                async for self._busiest in lists:
                    self.state.redraw_soon()
        # The next `draw` that finds the node online starts again.
        self._watching = None

    def stop_loading(self) -> None:
        super().stop_loading()
        if self._watching:
            self._watching.cancel()
        self._watching = self._busiest = None

    def draw(self) -> None:
        if not (node := self.state.nodes.get(self._node)):
            self.call_later(self.action_back)
            return
        found = [finding for finding in self.state.findings if finding.node == node.name]
        self._show_tabs(len(found))
        if self._tab == "Processes" and node.online and not self._watching:
            self._watching = self.ui.spawn("Listing the processes", self._watch_processes())
        plotted = self._tab == "Overview" and node.online
        self._page.display = self._tab not in ("Findings", "Log")
        self.lines.display = self._tab == "Log"
        self.findings.display = self._tab == "Findings"
        self.findings.show(found, f"None. {self.state.keys.shown('doctor')} runs the doctor.")
        ping: Line = [(f"ping {milliseconds(node.ping)}", "muted")] if node.online and node.ping else []
        self._page.set_title(joined([[(node.name, "")], [node_state(node, time.monotonic())]]), ping)
        self._page.show(lambda width: self._text(node, width))
        rows = min(len(node.gpus) + bool(node.gpus) + 4, self.app.size.height // 3)
        self._page.styles.height = rows + 2 if plotted else "1fr"
        charts = node_charts(node, self.state.history[node.name]) if plotted else []
        self._plots.show(charts[: 8 if self.app.size.height >= _ALL_PLOTS_FROM else 4])

    def follow(self) -> None:
        self._plots.advance()
        if self._tab == "Log":
            super().follow()

    def _show_tabs(self, findings: int) -> None:
        pieces: list[tuple[Line, str | None]] = []
        for number, tab in enumerate(TABS):
            label = f"{tab} ({findings})" if tab == "Findings" and findings else tab
            line: Line = [(f" {label} ", "selected" if tab == self._tab else "muted"), (" ", "")]
            pieces.append((line, f"tab({number})"))
        self._tabs.show(pieces)

    def _text(self, node: NodeState, width: int) -> list[Line]:
        if not node.online:
            return node_text.why_down(node, time.monotonic(), self.state.keys.shown("reconnect"), width)
        if self._tab == "Overview":
            return node_text.overview(node, self.state.history[node.name], width)
        if self._tab == "Processes":
            return node_text.processes(node, self._busiest, {run.id: run.job for run in self.state.runs}, width)
        if self._tab == "Network" and self._network:
            address = training_address(self._node, self.state.live_runs, self.state.links)
            return node_text.network(self._network, address, self._links(width), width)
        if self._tab == "Environment" and self._environment:
            return node_text.environment(node, *self._environment, width)
        return paragraph(self.pending(), width, "muted")

    def _links(self, width: int) -> list[Line]:
        ports = self.state.ports
        status = ports.status(self._node) if ports else None
        lines = network.both_ways(ports.report.links, self._node) if ports and ports.report else []
        lines += paragraph(status.detail, width, "muted" if status.ok else "error") if status else []
        return lines or [[(f"Not tested yet. {self.state.keys.shown('network')} tests them now.", "muted")]]

    def on_key(self, event: events.Key) -> None:
        """Digits choose a tab. So do the arrows, unless there is more to see at the side."""
        sideways = self._tab == "Log" or self._page.max_scroll_x
        steps = {} if sideways else {"left": TABS.index(self._tab) - 1, "right": TABS.index(self._tab) + 1}
        steps |= {str(number + 1): number for number in range(len(TABS))}
        if event.key in steps and self.focused is not self.prompt:
            event.stop()
            self.action_tab(steps[event.key])

    def action_next_tab(self) -> None:
        self.action_tab(TABS.index(self._tab) + 1)

    def action_previous_tab(self) -> None:
        self.action_tab(TABS.index(self._tab) - 1)

    def action_tab(self, number: int) -> None:
        self._tab = TABS[number % len(TABS)]
        self.stop_loading()
        self._page.rewind()
        if self._tab == "Log" and not self.lines.choice.nodes:
            self.lines.choose(Choice(nodes=frozenset([self._node])))
        self.tick(True)
        self.set_focus({"Findings": self.findings.table, "Log": self.lines}.get(self._tab, self._page))
        if self._tab == "Network" or (self._tab == "Environment" and not self._environment):
            self.action_key("again")
