"""The table of keys, and the user's changes to it."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rankdeck.tui.app import HANDLERS, VIEWS
from rankdeck.tui.keys import ACTIONS, EVERYWHERE, KeyMap
from rankdeck.tui.screens.main import MainView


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
@example({"start": "b", "stop": "S"})
def test_no_table_leaves_two_actions_on_one_key(wanted):
    keys = KeyMap(wanted)
    # F24 stands for no key, in an action that has given way.
    held = [keys.key(name) for name in EVERYWHERE if name in wanted or keys.key(name) != "f24"]
    assert len(set(held)) == len(held)
    assert (
        len(keys.changed.keys() & wanted) + len(keys.problems) >= len(wanted) and keys.changed.keys() <= ACTIONS.keys()
    )


def test_a_table_from_before_an_action_existed_keeps_its_key():
    keys = KeyMap({"start": "b", "stop": "p"})
    assert not keys.problems
    assert [keys.shown(name) for name in ("start", "stop", "debug", "pull")] == ["b", "p", ":", ":"]


def test_the_manual_lists_every_action_with_its_key():
    manual = (Path(__file__).parents[2] / "docs/screen.md").read_text(encoding="utf-8")
    keys = KeyMap({})
    assert [name for name in ACTIONS if f"| `{keys.shown(name)}` | `{name}` |" not in manual] == []


@pytest.mark.parametrize("view", [MainView, *VIEWS.values()])
def test_every_key_of_a_view_leads_somewhere(view):
    passed_on = {name for name in (*view.KEYS, *EVERYWHERE) if not hasattr(view, f"action_{name}")}
    assert passed_on <= {*VIEWS, *HANDLERS}
