"""`rankdeck plan`."""

from typing import TYPE_CHECKING

import typer

from ...runner.text import duration
from . import common, output

if TYPE_CHECKING:
    from ...runner.plan.measure import NodeAdvice
    from ...runner.plan.model import Prediction

EXAMPLE = "rankdeck plan finetune"


def plan(
    job: common.JobArgument = None,
    config: common.ConfigOption = None,
    nodes: common.NodesOption = None,
    json: common.JsonOption = False,
) -> None:
    """Predict which nodes make a job of the built-in trainer fastest."""
    from ...runner.findings import has_error
    from ...runner.plan.measure import plan_job

    common.require_writable()
    loaded = common.load(config)
    wanted, only = loaded.job(job), common.split_nodes(nodes)
    found = common.connected(loaded, lambda cluster: plan_job(cluster, wanted, output.report, only))
    if json:
        output.as_json(found)
    else:
        _show(found, wanted.name, wanted.nodes)
    raise typer.Exit(1 if has_error(found.findings) else 0)


def _row(each: "Prediction") -> tuple[str, ...]:
    nodes = ",".join(each.nodes) if len(each.nodes) <= 8 else f"{len(each.nodes)} nodes"
    speed = f"{each.samples_per_second:,.{1 if each.samples_per_second >= 10 else 2}f}"
    step = f"{each.step_seconds:.2f} s" if each.step_seconds >= 1 else f"{each.step_seconds * 1000:.0f} ms"
    return nodes, speed, step, f"{each.waiting:.0%}", duration(each.total_seconds), each.sync


def _show(found: "NodeAdvice", job: str, nodes: tuple[str, ...]) -> None:
    output.table(("NODES", "SAMPLES/S", "STEP", "NETWORK", "WHOLE RUN", "SYNC"), map(_row, found.sets))
    output.data(f"\n{found.verdict}")
    only = "" if found.best.nodes == nodes else f" --nodes {','.join(found.best.nodes)}"
    output.data(f"  rankdeck run {job}{only}")
    for each in found.compressed:
        gain = each.samples_per_second / found.best.samples_per_second
        output.data(
            f"With --sync {each.sync}, all nodes would be {gain:.1f}x as fast as that; it changes what is learnt."
        )
    if found.findings:
        output.data()
        output.findings(found.findings)
