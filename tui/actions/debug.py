"""The key that gives the terminal to a rank's debugger."""

from ...runner.runs import breakpoints
from ..screens.ui import Selected
from .debug_prompt import give_prompt
from .runs import require_run
from .ui import ActionUi


async def debug(ui: ActionUi, selected: Selected) -> None:
    if run := require_run(ui, selected):
        breakpoints.choose(run, None)
        await ui.step_aside(lambda: give_prompt(ui.state.cluster, run))
