"""The keys that act on one node."""

from ...runner.errors import RankdeckError
from ...runner.jobs.shell import shell_argv
from ..screens.ui import Selected
from .ui import ActionUi

_SSH_FAILED = 255


async def open_shell(ui: ActionUi, selected: Selected) -> None:
    if name := selected.node:
        argv = shell_argv(ui.state.cluster.config, name)
        status = await ui.hand_over(argv, f"A shell on {name}. `exit` returns to rankdeck.")
        if status == _SSH_FAILED and argv[0] == "ssh":
            raise RankdeckError(f"ssh did not get a shell on {name}.", "Its message shows when you quit.")


async def reconnect(ui: ActionUi, selected: Selected) -> None:
    if name := selected.node:
        ui.state.cluster.retry(name)
        ui.tell(f"{name} is online" if ui.state.nodes[name].online else f"Connecting to {name}")
