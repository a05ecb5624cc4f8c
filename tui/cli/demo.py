"""`rankdeck demo`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import RankdeckError
from . import common, output

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster

EXAMPLE = "rankdeck demo"
_STEPS_ON_SCREEN, _STEPS_PRINTED = 1000, 100


def demo(
    setup: Annotated[
        bool, typer.Option("--setup", help="Where no Python has torch, build one without asking.")
    ] = False,
) -> None:
    """Train a small model on two nodes that are both this machine. Needs no config."""
    from ...runner.enrol.demo import demo_project, find_torch, forget_training
    from ...runner.jobs.launch import start
    from ...runner.nodes.local import can_be_a_node
    from .foreground import launch

    common.require_writable()
    if not can_be_a_node():
        raise RankdeckError(
            "The demo trains on this machine, and only Linux and WSL2 machines can be nodes.",
            "Run it on one of those, or control them from here: `rankdeck init HOST...`.",
        )
    on_screen, python = common.has_terminal(), find_torch()
    config = demo_project(python, _STEPS_ON_SCREEN if on_screen else _STEPS_PRINTED)
    if not python:
        question = "No Python here has torch. Build an environment for the demo? It downloads up to a few GB."
        if not (setup or (on_screen and typer.confirm(question, default=True))):
            raise RankdeckError("The demo needs a Python with torch.", "`rankdeck demo --setup` builds one.")
        common.connected(config, _build_environment)
    training = common.connected(config, _is_training)
    if not training:
        forget_training(config)
    if not on_screen:
        job = config.job()
        raise typer.Exit(common.connected(config, lambda cluster: launch(cluster, start(cluster, job, output.report))))
    from ..app import open_screen

    open_screen(config, start_job=None if training else config.job().name)
    output.note(f"The demo is an ordinary project: try `rankdeck -c {config.root} runs`, or `stop`.")


async def _is_training(cluster: "Cluster") -> bool:
    from ...runner.runs.merged import runs

    await cluster.await_first_contact()
    return any(run.live for run in runs(cluster))


async def _build_environment(cluster: "Cluster") -> None:
    from ...runner.setup import SetupOptions, set_up

    if not (await set_up(cluster, SetupOptions(), output.report)).ok:
        raise RankdeckError("The demo's environment could not be built.", "Install torch yourself: pip install torch")
