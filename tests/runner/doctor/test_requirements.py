"""What the doctor reads from a project: its requirements, and the paths in a command."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.doctor.requirements import read_requirements
from rankdeck.runner.doctor.rules.command import named_paths

FILES = {
    "requirements.txt": """\
# training
--extra-index-url https://example.invalid/simple
numpy>=1.26  # arrays
peft[dev] == 0.18.0 \\
    --hash=sha256:00
-e .
./wheels/local.whl
local-1.0-py3-none-any.whl
git+https://example.invalid/a.git#egg=a
tool @ https://example.invalid/tool.zip
-r more/dev.txt
""",
    "more/dev.txt": "-r ../requirements.txt\n--requirement=last.txt",
    "more/last.txt": "tomli; python_version < '3.11'",
}


def test_requirements_as_pip_takes_them():
    found = read_requirements(FILES.__getitem__)
    assert [f"{each.name}{each.specifier}" for each in found] == ["numpy>=1.26", "peft==0.18.0", "tool", "tomli"]


@given(st.text("ab-r=<>1.;[]#@ \\\n'é"))
def test_any_text_is_read_without_raising(text):
    found = read_requirements(lambda path: text if path == "requirements.txt" else "")
    assert all(each.name in text for each in found)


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
