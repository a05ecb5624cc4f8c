"""The keys that cancel work and close the screen."""

from ..screens.dialogs import Confirm
from ..screens.ui import Selected
from .ui import ActionUi


async def cancel_work(ui: ActionUi, selected: Selected) -> None:
    """Cancel the newest work in progress. With none, quit."""
    if works := ui.state.works:
        ui.tell(f"Cancelled: {works[-1].title}")
        works[-1].cancel()
    else:
        await ui.action_quit()


async def quit_screen(ui: ActionUi, selected: Selected) -> None:
    question = Confirm("Quit?", "A launch is not complete, and would be cancelled.", "Quit")
    if not ui.state.launches or await ui.ask(question):
        await ui.action_quit()
