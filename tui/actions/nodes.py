"""What the screen does to one node: a shell, reconnecting, and taking it back into its run."""

from ...runner.errors import RankdeckError
from ...runner.findings import Finding
from ...runner.jobs.execute import shell_argv
from ...runner.jobs.rejoin import rejoin_rebooted_nodes
from ...runner.reporting import Progress
from ..render.findings import sentence
from ..screens.ui import Selected
from .ui import ActionUi

_SSH_FAILED = 255


async def open_shell(ui: ActionUi, selected: Selected) -> None:
    if name := selected.node:
        cluster = ui.state.cluster
        python = await cluster.python(name) if cluster.nodes[name].online else None
        argv = shell_argv(cluster.config, name, python.path if python else None)
        status = await ui.hand_over(argv, f"A shell on {name}. `exit` returns to rankdeck.")
        if status == _SSH_FAILED and argv[0] == "ssh":
            raise RankdeckError(f"ssh did not get a shell on {name}.", "Its message shows when you quit.")


async def reconnect(ui: ActionUi, selected: Selected) -> None:
    if name := selected.node:
        ui.state.cluster.retry(name)
        ui.tell(f"{name} is online" if ui.state.nodes[name].online else f"Connecting to {name}")


async def rejoin_rebooted(ui: ActionUi) -> None:
    """Take rebooted nodes back into their runs, for as long as the screen is open."""

    def report(news: str | Progress | Finding) -> None:
        if isinstance(news, Finding):
            ui.tell(sentence(news), news.fix, "warning")
        elif isinstance(news, str):
            ui.tell(news)

    await rejoin_rebooted_nodes(ui.state.cluster, report)
