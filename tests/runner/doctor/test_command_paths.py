"""The paths that the doctor finds in a command."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.doctor.rules.command import named_paths


@pytest.mark.parametrize(
    ("arguments", "roles"),
    [
        ("--resume_from_checkpoint out/checkpoint-500 --lr 0.1", {"out/checkpoint-500": "resume"}),
        (
            "--ckpt-dir=ckpt best.pth +trainer.init=a.pt",
            {"ckpt": "checkpoint", "best.pth": "checkpoint", "a.pt": "resume"},
        ),
        ("--dataset a.jsonl b.jsonl --output model.pt", {"a.jsonl": "input", "b.jsonl": "input"}),
        ("--download yes --save-checkpoint x.pt --data shard-{{node_rank}} --checkpoint-every 5", {}),
    ],
)
def test_paths_in_a_command(arguments, roles):
    assert {named.path: named.role for named in named_paths(("train.py", *arguments.split()))} == roles


@given(st.lists(st.text("-=a.pt", max_size=6) | st.just("--resume"), max_size=6))
def test_every_path_comes_from_an_argument(words):
    assert all(any(word.endswith(named.path) for word in words) for named in named_paths(("train.py", *words)))
