"""The keys that open a tool on a run: TensorBoard, and a rank's debugger."""

import asyncio
import contextlib
import os
import sys
import webbrowser

from ...runner.runs import debugging
from ...runner.runs.tensorboard import serve
from ..screens.ui import Selected
from .debug_prompt import give_prompt
from .runs import require_run
from .ui import ActionUi


async def open_tensorboard(ui: ActionUi, selected: Selected) -> None:
    if not (run := require_run(ui, selected)):
        return
    if run.id in ui.state.tensorboards:
        if address := ui.state.tensorboards[run.id]:
            await _present(ui, address)
        return
    ui.state.tensorboards[run.id] = None
    try:
        async with contextlib.aclosing(serve(ui.state.cluster, run)) as server:
            with ui.working("Starting TensorBoard"):
                ui.state.tensorboards[run.id] = address = await anext(server)
            await _present(ui, address)
            await anext(server)
    finally:
        del ui.state.tensorboards[run.id]


async def _present(ui: ActionUi, address: str) -> None:
    ui.copy_to_clipboard(address)
    ui.tell("TensorBoard", f"{address}\nThe address is copied, and works until you quit.", seconds=30)
    # Without a desktop, a text browser would take over the terminal.
    if sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        await asyncio.to_thread(webbrowser.open, address)


async def debug(ui: ActionUi, selected: Selected) -> None:
    if run := require_run(ui, selected):
        debugging.choose(run, None)
        await ui.step_aside(lambda: give_prompt(ui.state.cluster, run))
