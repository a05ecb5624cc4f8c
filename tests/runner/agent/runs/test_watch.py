"""What an agent reports of the runs that lie on its disk."""

import contextlib
import os
import shutil

import pytest

from rankdeck.runner.agent.model.record import Record, RecordChanges
from rankdeck.runner.agent.model.run_folder import RunFolder, runs_folder
from rankdeck.runner.agent.runs import watch
from rankdeck.runner.nodes.cluster import RECENT_RUNS


@pytest.fixture
def cleanup():
    runs_folder("p").mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        yield stack


def record(run, **fields):
    return Record(run, 1, "a", "job", 0, ("a",), ("train.py",), **fields)


def store(record):
    """Returns the lock that a keeper would hold."""
    return RunFolder.named("p", record.folder).create(record)


def news(cleanup, history=None):
    return filter(None, cleanup.enter_context(contextlib.closing(watch.records("p", history))))


def test_a_keeper_that_is_made_during_a_look_is_not_taken_for_a_dead_one(cleanup, monkeypatch):
    starting = record("run")
    folder = RunFolder.named("p", starting.folder)
    changes = news(cleanup)
    next(changes)
    folder.path.mkdir()
    is_alive = RunFolder.is_alive

    def made_just_after(_):
        monkeypatch.setattr(RunFolder, "is_alive", is_alive)
        folder.path.rmdir()
        cleanup.callback(os.close, store(starting))
        return False

    monkeypatch.setattr(RunFolder, "is_alive", made_just_after)
    assert [seen.alive for seen in next(changes).records] == [True]
    assert folder.read() == starting


def test_the_recent_runs_are_reported_and_every_live_one(cleanup):
    cleanup.callback(os.close, store(record("000")))
    for number in range(1, 60):
        os.close(store(record(f"{number:03}", phase="ended", launched=True)))
    assert sorted(int(seen.run) for seen in next(news(cleanup, RECENT_RUNS)).records) == [0, *range(10, 60)]
    assert len(next(news(cleanup)).records) == 60


def test_a_deleted_run_is_forgotten(cleanup):
    os.close(store(ended := record("run", phase="ended", launched=True)))
    changes = news(cleanup)
    assert next(changes).records == (ended,)
    shutil.rmtree(runs_folder("p"))
    assert next(changes) == RecordChanges(removed=(ended.folder,))


def test_what_cannot_be_opened_or_is_no_run_hides_nothing(cleanup, monkeypatch):
    def guarded(path, *flags, unguarded=os.open, **options):
        if str(path).endswith("roots.1.a"):
            raise PermissionError
        return unguarded(path, *flags, **options)

    os.close(store(ended := record("2027", phase="ended", launched=True)))
    (runs_folder("p") / "roots.1.a").mkdir()
    (runs_folder("p") / "notes.txt").touch()
    monkeypatch.setattr(os, "open", guarded)
    assert next(news(cleanup, 3)).records == (ended,)
