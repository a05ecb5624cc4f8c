"""Turns what was noted into findings, with causes above their consequences."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..findings import Finding, Severity
from .candidates import candidates
from .catalogue import CAUSES
from .lines import FRAME, LAUNCHER_LINE, PROGRESS
from .messages import Weight, weight_of
from .notes import Clue, Event, Log, Notes, Raised

_EVIDENCE_LINES = 30
_EVIDENCE_WIDTH = 600
_EVIDENCE_SIZE = 4000
_SUMMARY_WIDTH = 1000
_MOST_FINDINGS = 40
_NEVER_FATAL = {"c10d-ignores-node-rank", "clock-skew", "tailscale-relay"}
_LINES_IN_A_BURST = 8
_EXITS = ("exit", "abort")
_LIBRARY_FRAME = re.compile(r'-packages[/\\]|/lib/python|File "<|/rankdeck/runner/')
_VAGUE = re.compile(
    r"(?i)NCCL error|DistBackendError: *$|exited unexpectedly|Pin memory thread|CalledProcessError|KeyboardInterrupt"
    r"|CUDNN_STATUS|CUBLAS_STATUS|(?:cuda|gpu)\w* (?:is )?(?:not |un)available|_queue\.Empty|^EOFError$"
    r"|unable to find an? (?:engine|valid cuDNN)|Error building extension"
)


@dataclass
class _Lead:
    """One thing that went wrong, with the causes that it can have."""

    weight: Weight
    causes: list[str]
    event: Event
    lines: list[str]


def rank(notes: Notes) -> list[Finding]:
    leads = _merged(sorted(_leads(notes), key=lambda lead: (lead.weight, _is_open(lead), lead.event.order)))
    if not leads:
        return []
    first = leads[0]
    found = list(_findings(first, "error"))
    for lead in leads[1:]:
        if lead.weight <= Weight.SYMPTOM and not _is_accounted_for(lead, found):
            is_own_fault = lead.event.certain and lead.weight <= max(first.weight, Weight.CAUSE)
            found += _findings(lead, "error") if is_own_fault else list(_findings(lead, "warning"))[:1]
    found = found[:_MOST_FINDINGS] + list(_consequences(leads))
    distinct: dict[tuple[str, str | None], Finding] = {}
    for finding in found:
        distinct.setdefault((finding.id, finding.node), finding)
    return sorted(distinct.values(), key=lambda finding: finding.severity != "error")


def _is_open(lead: _Lead) -> bool:
    return len(lead.causes) > 1


def _leads(notes: Notes) -> Iterator[_Lead]:
    clues = [clue for name in notes.clues for clue in notes.named(name)]
    causes = {clue: candidates(clue, notes) for clue in clues}
    failed = notes.run_failed
    tracebacks = {clue: raised.lines for raised in notes.raised.events.values() for clue in raised.clues}
    for clue in clues:
        # A job that goes on after CUDA failed to start is training on the CPU.
        is_past = clue.outlived(failed) and (failed or causes[clue] != ["cuda-did-not-start"])
        if causes[clue] and not is_past and not _is_farewell(clue, failed):
            is_left_to_exception = causes[clue][0] == "rank-failed" and clue.name != "exit"
            if not is_left_to_exception:
                # Where the summary quotes the line, the evidence can show who raised it.
                lines = tracebacks.get(clue, clue.lines) if CAUSES[causes[clue][0]].quotes else clue.lines
                yield _Lead(_weight(clue, causes[clue]), causes[clue], clue, list(lines))
    for raised in notes.raised.events.values():
        known = [found for clue in raised.clues if (found := causes.get(clue)) and clue.name not in _EXITS]
        if not raised.outlived(failed) and all(found[0] == "rank-failed" for found in known):
            weight = Weight.VAGUE if known == [] and _VAGUE.search(raised.message) else Weight.EXCEPTION
            yield _Lead(weight, known[0] if known else ["rank-failed"], _with_nccl_warning(raised, notes), raised.lines)
    # A log that nothing above explains may still state its error in a line of its own.
    named = (clue for clue in clues if causes[clue] and causes[clue][0] != "rank-failed")
    explained = {clue.log for clue in named if not clue.outlived(failed) and clue.name not in _EXITS}
    explained |= {raised.log for raised in notes.raised.events.values() if not raised.outlived(failed)}
    for log in notes.logs:
        if log not in explained and (error := _last_error(log, notes)):
            yield _Lead(Weight.VAGUE if log.ended_at else Weight.EXIT, ["rank-failed"], error, error.lines)


def _last_error(log: Log, notes: Notes) -> Event | None:
    """The first line of the log's last burst of errors. Those long before it did not stop the job."""
    failed = notes.run_failed
    errors = [error for error in notes.errors.events.values() if error.log is log and not error.outlived(failed)]
    if not failed:
        errors = [error for error in errors if log.doing != "training" or "NCCL WARN" in error.lines[0]]
    errors.sort(key=lambda error: error.order)
    while len(errors) > 1 and errors[-1].order - errors[-2].order <= _LINES_IN_A_BURST:
        errors.pop()
    return errors[-1] if errors and log.doing != "finished" else None


def _with_nccl_warning(raised: Raised, notes: Notes) -> Raised:
    """Adds NCCL's first warning to an exception of NCCL that has no "Last error"."""
    if raised.detail or "NCCL error" not in raised.message:
        return raised
    errors = (error for error in notes.errors.events.values() if error.log is raised.log and not error.outlived(True))
    warnings = (error.lines[0].partition("NCCL WARN ")[2] for error in errors)
    return replace(raised, detail=next(filter(None, warnings), ""))


def _is_farewell(clue: Clue, failed: bool) -> bool:
    """Whether it is only the warning of a closed connection that healthy ranks give as they leave one by one."""
    return weight_of(clue.name) >= Weight.WAIT and not (clue.certain or failed) and clue.log.doing == "finished"


def _weight(clue: Clue, causes: list[str]) -> Weight:
    weight = weight_of(clue.name)
    if causes[0] in _NEVER_FATAL:
        return Weight.EXIT
    if clue.name == "dial" and len(causes) == 1:
        weight = Weight.CAUSE
    if weight == Weight.CAUSE and not (clue.certain or clue.uncaught):
        return Weight.REMARK
    return weight


def _merged(leads: list[_Lead]) -> list[_Lead]:
    """One lead for each cause on each node. Different exceptions stay apart, so that the first one shows."""
    merged: dict[tuple[str, str | None], _Lead] = {}
    for lead in leads:
        kept = merged.setdefault((lead.causes[0], lead.event.node), lead)
        if isinstance(kept.event, Clue) and isinstance(lead.event, Clue) and len(kept.lines) < 4:
            kept.lines = list(dict.fromkeys(kept.lines + lead.lines))
    return list(merged.values())


def _is_accounted_for(lead: _Lead, found: list[Finding]) -> bool:
    """Whether the lead is a symptom of something already reported, or a warning that the job got past."""
    if lead.weight == Weight.SYMPTOM and not (lead.event.certain or lead.event.uncaught):
        return True
    if lead.causes[0] in {finding.id for finding in found if finding.severity == "error"}:
        return lead.weight > Weight.EXCEPTION or lead.event.node is None
    nodes = (None, lead.event.node)
    return any(
        finding.id in lead.causes
        and (lead.weight == Weight.SYMPTOM or lead.event.node is None or finding.node in nodes)
        for finding in found
    )


def _findings(lead: _Lead, severity: Severity) -> Iterator[Finding]:
    evidence = _evidence(lead.lines)
    for place, name in enumerate(lead.causes):
        cause = CAUSES[name]
        summary, fix = cause.title, cause.fix
        if name == "rank-failed":
            summary, fix = _failure_summary(lead.event), _failure_fix(lead.event) or fix
        elif name == "peer-lost":
            summary += "; the cause is in the other nodes' logs"
        elif _is_open(lead):
            summary = f"{'Possibly' if place else 'Most likely'}: {summary}"
            fix = f"It is this if: {cause.tell}\n{fix}" if cause.tell else fix
        elif cause.quotes:
            summary = _shortened(f"{summary}: {_quoted(lead.event)}", _SUMMARY_WIDTH)
        level = "warning" if place or name in _NEVER_FATAL else severity
        yield Finding(name, level, lead.event.node, summary, evidence, fix)


def _consequences(leads: list[_Lead]) -> Iterator[Finding]:
    """Findings for the nodes that only lost a peer. If that is all there is, they point to the other logs."""
    first = leads[0]
    lost = CAUSES["peer-lost"]
    at_fault = {lead.event.node for lead in leads if lead.weight < Weight.WAIT}
    for lead in leads:
        if lead.causes[0] in _NEVER_FATAL:
            yield from _findings(lead, "warning")
        if lead.weight not in (Weight.WAIT, Weight.LOST):
            continue
        [finding] = _findings(replace(lead, causes=[lost.id]), "warning")
        if lead is first:
            yield finding
        elif at_fault and (lead.event.node not in at_fault or lead.event.log is not first.event.log):
            yield replace(finding, severity="info", summary=f"{lost.title}, which follows from the above", fix="")


def _quoted(event: Event) -> str:
    return " ".join(line.strip() for line in event.lines[-2:])


def _failure_summary(event: Event) -> str:
    """The log's own most telling line, for a failure that the catalogue does not know."""
    who = f"Rank {event.rank}" if event.rank else "A rank"
    if isinstance(event, Raised):
        message = event.message.removeprefix("what():").strip()
        if event.detail and not message.endswith(":"):
            summary = f"{who} failed in NCCL: {event.detail}"
        else:
            summary = f"{who} raised {message} {event.detail}".rstrip()
    elif not isinstance(event, Clue):
        summary = f"{who} reported: {_quoted(event)}"
    else:
        summary = "A rank failed without a Python exception"
        said = [line for line in event.lines[:-1] if not LAUNCHER_LINE.search(line)]
        if said and not PROGRESS.search(said[-1]):
            summary += f", after printing: {said[-1].strip()}"
    return _shortened(summary, _SUMMARY_WIDTH)


def _failure_fix(event: Event) -> str | None:
    """Where to start on an unknown exception: the last frame that is in the user's own code."""
    if not isinstance(event, Raised):
        return "Start from that line. `rankdeck logs` has what came before it."
    own = [line.strip() for line in event.lines if FRAME.match(line) and not _LIBRARY_FRAME.search(line)]
    steps = [f"Your own code was last at: {_shortened(own[-1], _EVIDENCE_WIDTH)}."] if own else []
    if "NCCL" in event.message:
        steps.append("NCCL_DEBUG=INFO in the job's `env` makes NCCL say more, and `rankdeck doctor` tries it alone.")
    elif "CUDA error" in event.message:
        steps.append("CUDA reports late: CUDA_LAUNCH_BLOCKING=1 in the job's `env` makes the traceback true.")
    elif own:
        steps.append(f"`rankdeck logs{f' --rank {event.rank}' if event.rank else ''}` has what came before it.")
    return " ".join(steps) or None


def _evidence(lines: list[str]) -> str:
    """The end of a traceback says the most, so that is what is kept."""
    kept = [_shortened(line, _EVIDENCE_WIDTH) for line in lines[-_EVIDENCE_LINES:]]
    while sum(map(len, kept)) + len(kept) > _EVIDENCE_SIZE:
        del kept[0]
    return "\n".join(kept)


def _shortened(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    tail = width // 3
    return f"{text[: width - tail - 3]} … {text[-tail:]}"
