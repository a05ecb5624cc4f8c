"""Turns what was noted into findings, with causes above their consequences."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..findings import Finding, Severity
from .candidates import candidates
from .catalogue import CAUSES
from .messages import Weight, weight_of
from .notes import Clue, Event, Notes, Raised

_EVIDENCE_LINES = 30
_EVIDENCE_WIDTH = 600
_EVIDENCE_SIZE = 4000
_SUMMARY_WIDTH = 200
_MOST_FINDINGS = 40
_NEVER_FATAL = {"c10d-ignores-node-rank", "clock-skew", "tailscale-relay"}
_VAGUE = re.compile(
    r"(?i)NCCL error|DistBackendError: *$|exited unexpectedly|Pin memory thread|CalledProcessError|KeyboardInterrupt"
    r"|CUDNN_STATUS|CUBLAS_STATUS|(?:cuda|gpu)\w* (?:is )?(?:not |un)available|_queue\.Empty|^EOFError$"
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
    for clue in clues:
        if causes[clue] and not clue.outlived(failed) and not _is_farewell(clue, failed):
            is_left_to_exception = causes[clue][0] == "rank-failed" and clue.name != "exit"
            if not is_left_to_exception:
                yield _Lead(_weight(clue, causes[clue]), causes[clue], clue, list(clue.lines))
    for raised in notes.raised.events.values():
        known = [found for clue in raised.clues if (found := causes.get(clue)) and clue.name not in ("exit", "abort")]
        if not raised.outlived(failed) and all(found[0] == "rank-failed" for found in known):
            weight = Weight.VAGUE if known == [] and _VAGUE.search(raised.message) else Weight.EXCEPTION
            yield _Lead(weight, known[0] if known else ["rank-failed"], raised, raised.lines)


def _is_farewell(clue: Clue, failed: bool) -> bool:
    """Healthy jobs warn of closed connections as their ranks leave one by one."""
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
    """A symptom of something already reported, or a warning that the job got past."""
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
            summary = _failure_summary(lead.event)
        elif name == "peer-lost":
            summary += "; the cause is in the other nodes' logs"
        elif _is_open(lead):
            summary = f"{'Possibly' if place else 'Most likely'}: {summary}"
            fix = f"It is this if: {cause.tell}\n{fix}" if cause.tell else fix
        level = "warning" if place or name in _NEVER_FATAL else severity
        yield Finding(name, level, lead.event.node, summary, evidence, fix)


def _consequences(leads: list[_Lead]) -> Iterator[Finding]:
    """Where a wait is all there is, send the reader on; where a cause is known, name the nodes that only followed."""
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


def _failure_summary(event: Event) -> str:
    who = f"Rank {event.rank}" if event.rank else "A rank"
    if isinstance(event, Raised):
        return _shortened(f"{who} raised {event.message.removeprefix('what():').strip()}", _SUMMARY_WIDTH)
    return "A rank failed without a Python exception"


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
