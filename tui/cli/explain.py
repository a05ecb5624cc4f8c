"""`rankdeck explain`."""

import io
import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ...runner.errors import UsageError
from . import common, output

if TYPE_CHECKING:
    from ...runner.findings import Finding

EXAMPLE = "rankdeck explain node1.log node2.log"


def explain(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN | FILE...]", help="A run, or any torchrun, NCCL or Gloo logs; - is standard input."
        ),
    ] = None,
    config: common.ConfigOption = None,
    json: common.JsonOption = False,
) -> None:
    """Say why a run failed, most likely cause first. Exits 1 if a finding is an error."""
    from ...runner.findings import has_error

    names = list(dict.fromkeys(sources or ())) or (["-"] if _has_input() else [])
    is_run = len(names) <= 1 and not any(name == "-" or "/" in name or os.path.isfile(name) for name in names)
    if is_run and (not names or common.config_path(config)):
        from ...runner.runs.diagnosis import explain_run

        findings = common.with_run(common.load(config), names[0] if names else None, explain_run)
    else:
        findings = _explain_files(names)
    if json:
        output.as_json({"findings": findings})
    elif findings:
        output.findings(findings)
    else:
        output.note("No failure shows in that log.")
    raise typer.Exit(1 if has_error(findings) else 0)


def _has_input() -> bool:
    if not sys.stdin or sys.stdin.isatty():
        return False
    return not isinstance(sys.stdin.buffer, io.BufferedReader) or bool(sys.stdin.buffer.peek(1))


def _explain_files(names: list[str]) -> list["Finding"]:
    from ...runner.explain import Explainer, explain_stream

    explainer = Explainer()
    for name in names:
        try:
            with sys.stdin.buffer if name == "-" and sys.stdin else open(name, "rb") as log:
                if isinstance(log, io.BufferedReader) and log.peek(2)[:2].count(0) == 1:
                    raise UsageError(f"{name} is not UTF-8 text.", "Save it as UTF-8.")
                explain_stream(explainer, log)
        except OSError as error:
            raise UsageError(f"Cannot read {name}: {error.strerror}.", "Name a log file, or a run's id.") from None
    return explainer.findings()
