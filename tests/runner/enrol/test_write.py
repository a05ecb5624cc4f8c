import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.config import load_config
from rankdeck.runner.config.edit import set_tunnel
from rankdeck.runner.config.load import NAME
from rankdeck.runner.enrol.write import Tables, name_for, save, unique_name
from rankdeck.runner.errors import UsageError

MINE = "# Café cluster\n[nodes.b]  # first\nlocal = true\n\n[jobs.x]\ncommand = 'x.py'  # no newline"
NEW = Tables({"a.lan": {"host": "dev@a.lan", "env": {"WORD": "naïve"}}})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cluster.toml"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_appending_keeps_every_byte_the_encoding_and_the_mode(path, mark, encoding, newline):
    before = (mark + MINE.replace("\n", newline)).encode(encoding)
    path.write_bytes(before)
    path.chmod(0o640)
    save(path, NEW)
    after = path.read_bytes()
    assert after.startswith(before)
    assert not {"\r", "\n"} & set(after.decode(encoding).replace(newline, ""))
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    nodes = load_config(path).nodes
    assert list(nodes) == ["b", "a.lan"] and nodes["a.lan"].env == {"WORD": "naïve"}


@pytest.mark.parametrize("text", ["nodes = { b = { local = true } }\n", '[nodes."a.lan"]\n', "[nodes.b\n"])
def test_a_file_that_would_not_parse_is_left_alone(path, text):
    path.write_text(text)
    with pytest.raises(UsageError):
        save(path, NEW)
    assert path.read_text() == text and os.listdir(path.parent) == [path.name]


def test_a_new_file_never_replaces_one(path):
    path.write_text(MINE)
    with pytest.raises(UsageError, match="exists already"):
        save(path, NEW, must_be_new=True)
    assert path.read_text() == MINE


def test_a_link_stays_a_link(path, tmp_path):
    (tmp_path / "real.toml").write_text(MINE)
    path.symlink_to("real.toml")
    save(path, NEW)
    assert path.is_symlink() and "a.lan" in (tmp_path / "real.toml").read_text()


def test_a_local_default_does_not_capture_a_new_host(path):
    path.write_text("[defaults]\nlocal = true\n[nodes.b]\n")
    assert not save(path, NEW)[0].nodes["a.lan"].local


def test_writers_at_once_lose_nothing(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: save(path, Tables({f"n{number}": {}})), range(16)))
    assert len(load_config(path).nodes) == 16


@given(st.lists(st.text(max_size=80), max_size=6))
def test_any_words_become_distinct_valid_names(words):
    names = []
    for word in [*words, *words]:
        names.append(unique_name(word, names))
    assert len(set(names)) == len(names) and all(map(NAME.fullmatch, names))


def test_nodes_are_named_after_their_machines():
    assert name_for("dev@Laptop.lan:2222", "other") == "laptop"
    assert name_for("dev@192.0.2.7", "Attic.home") == "attic"
    assert unique_name(name_for("192.0.2.7"), ()) == "192-0-2-7"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[nodes.a]", 'tunnel = "auto"\n\n[nodes.a]'),
        ("# Café\n\nname = 'x'\n[nodes.a]\n", "# Café\n\ntunnel = \"auto\"\nname = 'x'\n[nodes.a]\n"),
        ("# The desk\n[nodes.a]\n", 'tunnel = "auto"\n\n# The desk\n[nodes.a]\n'),
        ("tunnel = 'never'\n[nodes.a]\n", "tunnel = 'never'\n[nodes.a]\n"),
    ],
)
def test_the_tunnel_line_is_added_once_and_nothing_else_changes(tmp_path, encoding, newline, before, after):
    (path := tmp_path / "cluster.toml").write_bytes(f"{before}\n".replace("\n", newline).encode(encoding))
    assert set_tunnel(path, "auto").tunnel
    assert path.read_bytes() == f"{after}\n".replace("\n", newline).encode(encoding)
