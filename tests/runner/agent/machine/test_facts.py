"""What the doctor reads on a node: scripts, checkpoints and logind's settings."""

import io
import json
import os
import pickle
import zipfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rankdeck.runner.agent.base import environment
from rankdeck.runner.agent.machine.facts import power
from rankdeck.runner.agent.machine.facts.paths import path_facts
from rankdeck.runner.agent.machine.facts.power import parse_logind
from rankdeck.runner.agent.machine.facts.script import read_script

CUMEM = "NCCL_CUMEM_HOST_ENABLE"


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", bytes(200_000))
    return buffer.getvalue()


def safetensors():
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 200_000]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(200_000)


def look(folder, name, content):
    (folder / name).write_bytes(content)
    return path_facts(str(folder), (name,))[name]


@pytest.mark.parametrize(("name", "content"), [("a.pt", zipped()), ("a.safetensors", safetensors())], ids=["zip", "st"])
@given(cut=st.integers(0, 200_000))
def test_a_checkpoint_cut_anywhere_is_damaged(tmp_path, name, content, cut):
    assert look(tmp_path, name, content).damage is None
    assert look(tmp_path, name, content[:cut]).damage


@given(st.binary(max_size=40))
def test_any_header_is_read_without_raising(tmp_path, header):
    content = len(header).to_bytes(8, "little") + header
    assert look(tmp_path, "a.safetensors", content).size == len(content)


def test_torchs_older_format_is_not_called_damaged(tmp_path):
    assert look(tmp_path, "a.pt", pickle.dumps({"step": 1}, 2)).damage is None


def test_folders_pipes_and_words_that_are_no_path(tmp_path):
    for name in ("empty", "full"):
        (tmp_path / name).mkdir()
    (tmp_path / "full/step-1.pt").write_bytes(zipped()[:100])
    os.mkfifo(tmp_path / "pipe")
    found = path_facts(str(tmp_path), ("empty", "full", "pipe", "absent", "x" * 5000, "a\0b"))
    assert list(found) == ["full", "pipe"]
    assert found["full"].damage.startswith("step-1.pt: ")


def script_of(folder, source, **others):
    for name, text in {"train": source, **others}.items():
        path = folder / f"{name}.py"
        path.write_text(text, errors="replace")
    return read_script(str(folder), ("train.py",), True)


def test_only_imports_that_always_happen_are_required(tmp_path):
    source = """
import os, __main__, numpy.linalg, helper
try:
    import wandb
except ImportError:
    pass
def later():
    import lazy, rarely
if __name__ == "__main__":
    from yaml import safe_load
"""
    helper = "import train, peft\nif __name__ == '__main__':\n    import demo"
    script = script_of(tmp_path, source, helper=helper, rarely="import deep")
    assert script.required == {"numpy": "train.py:2", "peft": "helper.py:1", "yaml": "train.py:10"}
    assert script.optional == ("deep", "demo", "lazy", "wandb")
    assert list(read_script(str(tmp_path), ("train.py",), False).required) == ["numpy", "yaml"]


def test_a_module_and_its_relative_imports(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/__main__.py").write_text("from . import model\nfrom .data import load")
    (tmp_path / "pkg/model.py").write_text("import einops")
    (tmp_path / "pkg/data.py").write_text("import datasets")
    assert list(read_script(str(tmp_path), ("-m", "pkg"), True).required) == ["einops", "datasets"]
    assert read_script(str(tmp_path), ("-m", "installed"), True) is None


@pytest.mark.parametrize(
    ("source", "traits"),
    [
        ("def main():\n    dist.init_process_group(backend='nccl')", {"nccl", "cuda"}),
        ("if many:\n    init_process_group('nccl')", {"cuda"}),
        ("init_process_group('nccl' if torch.cuda.is_available() else 'gloo')", {"cuda", "asks-for-gpu", "gloo"}),
        ("# init_process_group('nccl')", set()),
        ("load(load_in_4bit=True, device_map={'': 0})", {"quantised", "fixed-device-map"}),
        ("load(load_in_4bit=False, device_map={'': rank})", set()),
        ("f(use_reentrant=True); DDP(m, find_unused_parameters=True)", {"reentrant", "find-unused"}),
        ("sys.path.insert(0, 'lib')", {"sys-path"}),
    ],
)
def test_traits(tmp_path, source, traits):
    assert set(script_of(tmp_path, source).traits) == traits


WORDS = ["import ", "from ", ".", "..", "train", "x", " import ", "*", "\n", "(", ")", "if x:", " ", "\0", "é"]


@given(st.lists(st.sampled_from(WORDS), max_size=8).map("".join))
@example(f"import {'x' * 300}")
def test_any_source_is_read_without_raising(tmp_path, source):
    script = script_of(tmp_path, source)
    assert script is None or "train" not in script.required


def test_logind_settings():
    lines = ["[Login]", "#RemoveIPC=yes", "IdleAction=lock", "IdleAction = suspend"]
    lines += ["KillOnlyUsers=a", "KillOnlyUsers=", "KillOnlyUsers=b", "KillOnlyUsers=c"]
    assert parse_logind(lines) == {"IdleAction": "suspend", "KillOnlyUsers": "b c"}


@given(st.lists(st.text()))
def test_comments_set_nothing(lines):
    assert parse_logind([*lines, *(f"#{line}" for line in lines)]) == parse_logind(lines)


def test_the_login_screens_own_sleep_is_read_where_it_runs(tmp_path, monkeypatch):
    gsettings = tmp_path / "gsettings"
    gsettings.write_text(
        """#!/bin/sh\n[ $DCONF_PROFILE = gdm ] && case $3 in *type) echo "'suspend'";; *) echo 900;; esac"""
    )
    gsettings.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for owners, seconds in (({64000: "Debian-gdm"}, 900), ({64000: "ann"}, None)):
        monkeypatch.setattr(power, "_gnome_power_users", owners.copy)
        assert (power.power(True).login_screen_sleep, power.power(True).desktop_sleep) == (seconds, None)


@pytest.mark.parametrize(("inside", "own", "value"), [(True, {}, "0"), (True, {CUMEM: "1"}, "1"), (False, {}, None)])
def test_a_node_that_is_a_container_turns_cumem_off_unless_told(monkeypatch, inside, own, value):
    monkeypatch.setattr(environment, "in_container", lambda: inside)
    assert environment.process_environment("/bin/python", own, {}).get(CUMEM) == value
