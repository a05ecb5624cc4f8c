"""The TensorBoard key: starts one for the run, shows its address, and ends it with the screen."""

import asyncio
import contextlib
import os
import sys
import webbrowser
from typing import TYPE_CHECKING

from ..runner.runs.merged import Run
from ..runner.runs.tensorboard import serve

if TYPE_CHECKING:
    from .app import RankdeckApp


async def open_tensorboard(app: "RankdeckApp", run: Run) -> None:
    if run.id in app.tensorboards:
        if address := app.tensorboards[run.id]:
            await _present(app, address)
        return
    app.tensorboards[run.id] = None
    try:
        async with contextlib.aclosing(serve(app.deck.cluster, run)) as server:
            with app.working("Starting TensorBoard"):
                app.tensorboards[run.id] = address = await anext(server)
            await _present(app, address)
            await anext(server)
    finally:
        del app.tensorboards[run.id]


async def _present(app: "RankdeckApp", address: str) -> None:
    app.copy_to_clipboard(address)
    app.tell("TensorBoard", f"{address}\nThe address is copied, and works until you quit.", seconds=30)
    # Without a desktop, a text browser would take over the terminal.
    if sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        await asyncio.to_thread(webbrowser.open, address)
