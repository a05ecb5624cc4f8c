"""The records of queued runs that have no keeper, and what the queue reads from those that have one."""

import dataclasses
import os
import time
from collections.abc import Sequence
from pathlib import Path

from ..base import places
from ..keeper.client import first_record
from ..model.record import UNKNOWN_JOB, HeldSave, Incident, Notice, Outcome, Record, Waiting
from ..model.run_folder import RunFolder
from .model import Fate, Ticket


def now(ticket: Ticket) -> float:
    """The time on the run's clock."""
    return max(ticket.spec.created, time.time() + ticket.clock_offset)


def blank(ticket: Ticket, node: str, generation: int, waiting: Waiting | None = None) -> Record:
    takes_part = node in ticket.spec.names
    record = first_record(ticket.spec, node if takes_part else ticket.spec.names[0])
    workdir = record.workdir if takes_part else ""
    # A run that went back into the queue has trained on since that save.
    save = ticket.spec.from_save if waiting and generation == ticket.spec.generation else None
    return dataclasses.replace(
        record, node=node, generation=generation, workdir=workdir, waiting=waiting, from_save=save
    )


def write_elsewhere(ticket: Ticket, node: str, fate: Fate, saves: tuple[HeldSave, ...] = ()) -> None:
    """Record what `node` has heard of a run that has started on other nodes, and the `saves` that it has copied."""
    project, record = ticket.spec.project, blank(ticket, node, fate.generation)
    record = RunFolder.named(project, record.folder).read() or record
    record = dataclasses.replace(record, saves=saves, saved_at=saves[0].time) if saves else record
    outcome = fate.outcome or record.outcome
    _write_ended(project, dataclasses.replace(record, elsewhere=True, nodes=fate.nodes, outcome=outcome))


def write_unstarted(ticket: Ticket, node: str, fate: Fate) -> None:
    """Record a run that was cancelled, or that failed before it had a keeper on `node`."""
    record = dataclasses.replace(blank(ticket, node, fate.generation), updated=now(ticket), outcome=fate.outcome)
    if fate.outcome == "stopped":
        notice = Notice("run-cancelled", None, fate.why, fix=f"`rankdeck retry {record.run}` queues it again.")
        record = dataclasses.replace(record, cancelled=True, after=ticket.after, notices=(notice,) if fate.why else ())
    else:
        attempt = fate.attempt - 1
        incidents = (Incident("launch", node, attempt, record.updated, fate.why, fatal=True),) if fate.why else ()
        record = dataclasses.replace(record, nodes=fate.nodes, launched=True, incidents=incidents)
    _write_ended(ticket.spec.project, record)


def write_damaged(member: Path, error: Exception) -> None:
    """Tell of waiting runs whose files cannot be read, in a record of its own."""
    node, moment = member.name.partition(".")[2], time.time()
    text = f"the queue's files on {node} cannot be read, so the runs that waited there are gone"
    record = Record(
        run=time.strftime("%Y%m%d-%H%M%S-lost", time.gmtime(moment)),
        generation=1,
        node=node,
        job=UNKNOWN_JOB,
        created=moment,
        nodes=(node,),
        command=(),
        outcome="stopped",
        cancelled=True,
        notices=(Notice("run-cancelled", node, text, str(error), "Queue them again."),),
    )
    _write_ended(member.parent.name, record)


def _write_ended(project: str, record: Record) -> None:
    record, folder = dataclasses.replace(record, phase="ended"), RunFolder.named(project, record.folder)
    if not (stored := folder.read()) or stored.elsewhere:
        places.make_private(folder.path.parent)
        lock = folder.reopen() if folder.path.exists() else folder.create(record)
        if lock is not None:
            try:
                folder.log.touch(mode=0o600)
                folder.seal(record)
            finally:
                os.close(lock)


def result_of(records: Sequence[Record]) -> Outcome | None:
    """How a run has ended, from its records on one machine. None if it has not, or if only other nodes can tell."""
    if any(record.phase != "ended" for record in records):
        return None
    # A restart that was withdrawn leaves the run as it was.
    last = max(records, key=lambda each: (each.launched or each.elsewhere, each.generation, each.launched))
    goes_on_without = last.elsewhere or (len(last.nodes) > 1 and last.attempts_left)
    return last.outcome or (None if goes_on_without else "failed")
