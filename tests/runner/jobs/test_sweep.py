"""What `--sweep` makes of its text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.errors import UsageError
from rankdeck.runner.jobs.sweep import combinations, commands, filled
from rankdeck.runner.runs.spec import new_run_ids


def test_every_combination_is_made_and_values_stay_as_typed():
    assert combinations(["lr=1e-4, 0.10", '--betas="0.9,0.95"', "tag=é=1"]) == [
        {"lr": lr, "betas": "0.9,0.95", "tag": "é=1"} for lr in ("1e-4", "0.10")
    ]


def test_a_setting_fills_its_placeholder_or_is_appended():
    settings = {"lr": r"{{seed}}\1", "seed": "1"}
    assert filled(["t.py", "--out={{run}}/{{lr}}"], settings) == ("t.py", r"--out={{run}}/{{seed}}\1", "--seed=1")


@pytest.mark.parametrize(
    ("source", "typed", "axis", "made"),
    [
        ("import hydra", "t.py", "model.lr=1", "t.py model.lr=1"),
        ("from hydra import main", "t.py a=0 --config-name big", "lr=1", "t.py a=0 lr=1 --config-name big"),
        ("import hydra", "t.py +seed=0 a=0", "seed=1", "t.py +seed=1 a=0"),
        ("", "t.py a=0", "lr=1", "t.py a=0 lr=1"),
        ("", "t.py", "+model/size=big", "t.py +model/size=big"),
        ("", "llamafactory-cli train sft.yaml", "lr=1", "llamafactory-cli train sft.yaml lr=1"),
        ("import argparse", "t.py --set a=0", "lr=1", "t.py --set a=0 --lr=1"),
    ],
)
def test_a_hydra_script_gets_overrides(tmp_path, source, typed, axis, made):
    (tmp_path / "t.py").write_text(source)
    assert commands(typed.split(), combinations([axis]), tmp_path) == [tuple(made.split())]


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        (["lr"], "not a name with values"),
        (["lr="], "empty value"),
        (["lr=1,,2"], "empty value"),
        (["lr=1,1"], "twice"),
        (["lr=1", "lr=2"], "twice"),
        (["run=1,2"], "fills in"),
        (['lr="1,2'], "cannot be read"),
        ([f"a{number}=0,1,2,3,4,5,6,7,8,9" for number in range(5000)], "the limit is 1,000"),
    ],
)
def test_a_slip_is_named(axes, words):
    with pytest.raises(UsageError, match=words):
        combinations(axes)


@given(st.lists(st.text('ab=,"-\n {}\0', max_size=8), max_size=3))
def test_any_text_gives_distinct_runs_or_a_message(axes):
    try:
        found = combinations(axes)
    except UsageError as error:
        assert error.fix
    else:
        assert len({tuple(each.items()) for each in found}) == len(found)


def test_the_ends_of_ids_do_not_repeat():
    known = new_run_ids(0, 1000, [])
    assert len({run[-4:] for run in [*known, *new_run_ids(1, 1000, known)]}) == 2000
