"""`rankdeck doctor`."""

import collections
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import UsageError
from ...runner.text import plural
from . import common, completion, output

if TYPE_CHECKING:
    from ...runner.doctor.examine import Examination
    from ...runner.nodes.cluster import Cluster

EXAMPLE = "rankdeck doctor finetune --report doctor.md"


def doctor(
    job: Annotated[
        str | None,
        typer.Argument(metavar="[JOB]", help="Else every node and every job.", autocompletion=completion.job_names),
    ] = None,
    config: common.ConfigOption = None,
    nodes: common.NodesOption = None,
    json: common.JsonOption = False,
    report: Annotated[
        Path | None, typer.Option("--report", metavar="FILE", help="Also write a Markdown page for a bug report.")
    ] = None,
) -> None:
    """Check the nodes, the network and the job, then try a real all-reduce. Exits 1 on an error."""
    from ...runner.doctor.examine import examine
    from ...runner.findings import has_error
    from .tunnel_offer import offer_tunnel

    settings = common.load_or_local(config)
    chosen = settings.job(job) if job else None
    names = None if nodes is None else settings.select(common.split_nodes(nodes))
    if report:
        _refuse_unusable(report)

    async def check(cluster: "Cluster") -> "Examination":
        result = await examine(cluster, chosen, output.report, names)
        if not json and await offer_tunnel(cluster, result.findings):
            return await examine(cluster, chosen, output.report, names)
        return result

    result = common.connected(settings, check)
    if json:
        output.as_json({"findings": result.findings})
    else:
        _show(result)
    if report:
        _write(report, result.page)
    raise typer.Exit(1 if has_error(result.findings) else 0)


def _show(result: "Examination") -> None:
    from ...runner.doctor.drift import ODD_MARK
    from ...runner.doctor.report import fold

    if result.drift.rows:
        heading, *rows = result.drift.cells()
        output.table(heading, rows)
        output.data(f"{ODD_MARK} the odd one out\n" if result.drift.has_odd else "")
    folded = fold(result.findings)
    for line in result.passed:
        output.data(f"ok {line}")
    output.findings(folded)
    counts = collections.Counter(finding.severity for finding in folded)
    faults = [plural(counts[severity], severity) for severity in ("error", "warning") if counts[severity]]
    skipped = sum(finding.id == "check-skipped" for finding in folded)
    not_run = f" {plural(skipped, 'check')} did not run." if skipped else ""
    output.data(f"\n{', '.join(faults) or 'No fault found'}.{not_run}")


def _refuse_unusable(path: Path) -> None:
    """Refuse a report's path that cannot be written. Done before the checks, which take a while."""
    from ...runner.doctor.report import TITLE

    try:
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"Cannot write the report to {path}.", "Name a file in a folder that exists.")
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(TITLE)) not in (b"", TITLE.encode()):
                    raise UsageError(f"{path} exists and is no earlier report.", "Choose another name, or remove it.")
    except OSError as error:
        raise _cannot_write(path, error) from None


def _write(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise _cannot_write(path, error) from None
    output.note(f"Wrote {path}. It names your nodes, addresses and paths, but no secret.")


def _cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write the report to {path}: {error.strerror}.", "Name another file.")
