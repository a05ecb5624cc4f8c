"""When a rank waits for a copy."""

from unittest.mock import Mock

import pytest

from rankdeck.runner.rank.hooks import saves, steps


@pytest.mark.parametrize(("steps_between", "waits"), [(1, 2), (50, 6)])
def test_only_a_script_that_reads_at_every_step_stops_waiting(tmp_path, monkeypatch, steps_between, waits):
    monkeypatch.setenv("RANKDECK_SHARED", f'{{"out": "{tmp_path}"}}')
    monkeypatch.setattr(saves, "clock", clock := steps.StepClock())
    monkeypatch.setattr(saves, "when_imported", Mock())
    monkeypatch.setattr(saves.sys, "addaudithook", add_hook := Mock())
    (rank := saves.Saves()).start(str(tmp_path / "events"))
    rank.wait_for_copies = Mock()
    (path := tmp_path / "best.pt").touch()
    for _ in range(6):
        clock.count += steps_between
        add_hook.call_args.args[0]("open", (path, "r", 0))
    assert rank.wait_for_copies.call_count == waits
