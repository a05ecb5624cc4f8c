"""The screen and its cluster.toml, with real agents on this machine."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.config import load_config
from rankdeck.tui.cli.common import load_or_local
from rankdeck.tui.keys import ACTIONS, EVERYWHERE, KeyMap
from tests.tui.driving import opened

ONE = "[nodes.first]\nlocal = true\n"


async def test_an_edit_is_picked_up_and_a_broken_one_is_survived(terminal, tmp_path):
    path = tmp_path / "cluster.toml"
    path.write_text(ONE)
    async with opened(load_config(path)) as screen:
        await screen.shows("1/1 nodes", "No job yet")
        path.write_text(ONE + 'wrokdir = "x"\n')
        await screen.tells("`workdir`")
        await screen.shows("1/1 nodes", "cluster.toml has a mistake")
        path.write_text(ONE + '[nodes.second]\nlocal = true\n[keys]\nquit = "Q"\n')
        await screen.shows("2/2 nodes", "Q Quit")
        await screen.lacks("has a mistake")
        await screen.press("j", "enter")
        await screen.shows("second · ● online")
        path.write_text(ONE)
        await screen.shows("1/1 nodes", "PORTS", "q Quit")


async def test_without_a_file_it_shows_this_machine(terminal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with opened(load_or_local(None)) as screen:
        await screen.shows("1/1 nodes", "No cluster.toml here", "a Add node")
        await screen.press("s")
        await screen.shows("has no job")
        await screen.press("escape")
        (tmp_path / "cluster.toml").write_text(ONE)
        await screen.shows("first")


@pytest.mark.parametrize(
    ("wanted", "problem"),
    [
        ({"strat": "b"}, "Did you mean `start`?"),
        ({"start": "crtl+s"}, "Did you mean `ctrl+s`?"),
        ({"start": ""}, "is no key"),
        ({"start": "x"}, "is the key of `stop`"),
        ({"wrap": "q"}, "is the key of `quit`"),
        ({"start": "Down"}, "is reserved"),
    ],
)
def test_a_key_that_cannot_work_is_named_and_left_out(wanted, problem):
    keys = KeyMap(wanted)
    assert not keys.changed and problem in keys.problems[0]


def test_spellings_of_a_key():
    keys = KeyMap({"start": "Ctrl+S", "stop": "F5", "sort": "percent_sign", "back": "Esc", "wrap": "R2"})
    assert keys.changed == {"start": "ctrl+s", "stop": "f5", "sort": "%", "back": "escape"}


@given(st.dictionaries(st.sampled_from(EVERYWHERE) | st.text(), st.sampled_from("sxrqjb") | st.text(max_size=8)))
def test_no_table_leaves_two_actions_on_one_key(wanted):
    keys = KeyMap(wanted)
    assert len({keys.key(name) for name in EVERYWHERE}) == len(EVERYWHERE)
    assert len(keys.changed) + len(keys.problems) == len(wanted) and keys.changed.keys() <= ACTIONS.keys()


def test_the_manual_lists_every_action_with_its_key():
    manual = (Path(__file__).parents[2] / "docs/screen.md").read_text(encoding="utf-8")
    keys = KeyMap({})
    assert [name for name in ACTIONS if f"| `{keys.shown(name)}` | `{name}` |" not in manual] == []
