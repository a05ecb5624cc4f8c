"""`rankdeck compare`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import UsageError
from . import common, completion, output, run_fields

if TYPE_CHECKING:
    from ...runner.nodes.cluster import Cluster
    from ...runner.runs.last_progress import LastProgress
    from ...runner.runs.merged import Run

EXAMPLE = "rankdeck compare --by loss"


def compare(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            autocompletion=completion.job_names,
            help="Runs or sweeps; else the newest sweep, or all.",
        ),
    ] = None,
    by: Annotated[
        str, typer.Option("--by", metavar="NAME", help="A number that the script prints by name, such as eval_loss.")
    ] = "loss",
    highest: Annotated[
        bool | None, typer.Option("--highest/--lowest", help="Which is best; else guessed from the name.")
    ] = None,
    config: common.ConfigOption = None,
    json: common.JsonOption = False,
) -> None:
    """Print the settings in which runs differ, and their results, best first."""
    from ...runner.runs import comparison
    from ...runner.runs.last_progress import last_progress
    from ...runner.runs.merged import gather_runs

    if not any(map(str.isalnum, by)):
        raise UsageError("--by needs the name of a number.", "Write it like --by eval_loss.")

    async def work(cluster: "Cluster") -> list[str]:
        known = await gather_runs(cluster)
        sweep = next((run.label.sweep for run in known if run.label.sweep), None)
        runs = comparison.named_runs(cluster, names) if names else [run for run in known if run.label.sweep == sweep]
        progress = await last_progress(cluster, runs)
        values = {run.id: progress[run.id].loss for run in runs}
        if by != "loss":
            values = await comparison.results(cluster, runs, by)
        runs, differing = comparison.best_first(runs, values, by, highest), comparison.differing_settings(runs)
        if json:
            extra = {run.id: {"differs": differing[run.id], "value": values[run.id]} for run in runs}
            output.as_json({"runs": [run_fields.as_json(run, progress[run.id]) | extra[run.id] for run in runs]})
        elif runs:
            _print_table(runs, differing, progress, by, values)
        else:
            output.note("There are no runs yet. Start some with `rankdeck run --sweep NAME=A,B`.")
        return run_fields.unreachable(cluster)

    run_fields.exit_if_unreachable(common.connected(common.load(config), work, history=None))


def _print_table(
    runs: list["Run"],
    differing: dict[str, dict[str, str]],
    progress: dict[str, "LastProgress"],
    by: str,
    values: dict[str, float | None],
) -> None:
    columns = list(dict.fromkeys(name for run in runs for name in differing[run.id]))
    named = len({run.label.name for run in runs}) > 1
    rows = (
        [
            run.id,
            *([run_fields.clipped(run.label.name or output.UNKNOWN, 30)] if named else []),
            *(run_fields.clipped(differing[run.id].get(name, output.UNKNOWN), 40) for name in columns),
            *(run_fields.state(run), run_fields.step(progress[run.id]), run_fields.took(run)),
            run_fields.number(values[run.id]),
        ]
        for run in runs
    )
    output.table(["RUN", *(["NAME"] if named else []), *columns, "STATE", "STEP", "TOOK", by], rows)
