"""The record stays small, however long a run goes on failing."""

import pytest

from rankdeck.runner.agent.base.clock import RunClock
from rankdeck.runner.agent.keeper.journal import Journal
from rankdeck.runner.agent.model.record import Incident, Record
from rankdeck.runner.agent.model.run_folder import RunFolder


@pytest.fixture
def journal(tmp_path):
    return Journal(RunFolder(tmp_path), Record("run", 1, "a", "job", 0, ("a",), ("train.py",)), RunClock(0))


def test_only_the_last_attempts_and_incidents_are_kept(journal):
    for number in range(1, 301):
        journal.begin_attempt(number, ("a",))
        journal.add(Incident("exception", "a", number, number, "raised", detail="x" * 8000))
    record = journal.record
    assert [attempt.number for attempt in record.attempts] == list(range(201, 301))
    assert [incident.attempt for incident in record.incidents] == list(range(101, 301))
    assert record.incidents[-1].detail and sum(len(incident.detail) for incident in record.incidents) <= 64_000


def test_what_peers_repeat_in_every_heartbeat_is_recorded_once(journal):
    shared = [Incident("exception", f"n{peer}", 1 + peer % 2, peer, "raised", detail="x" * 3000) for peer in range(63)]
    for incident in shared * 3:
        journal.add(incident)
    assert [incident.node for incident in journal.record.incidents] == [incident.node for incident in shared]
