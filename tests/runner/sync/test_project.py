"""Which files make up the project."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rankdeck.runner.config import Config, Job, Node
from rankdeck.runner.config.ignore import Patterns, read_lines
from rankdeck.runner.sync.contents import Contents
from rankdeck.runner.sync.findings import large_project
from rankdeck.runner.sync.project import Project
from rankdeck.runner.sync.push import scope

TREE = ["a.py", "b.o", "a b", "src/a.py", "src/b.o", "src/lib/a.py", "src/lib/src", "lib/b.o", "lib/src/a.py"]
NAMES = ["*", "**", "*.o", "*.py", "a.py", "src", "lib", "?.o", "[ab].*", "[!a]*", "a\\ b", "l*"]
pattern = st.builds(
    lambda sign, anchor, parts, end: sign + anchor + "/".join(parts) + end,
    st.sampled_from(["", "", "!", "!", "#"]),
    st.sampled_from(["", "", "/"]),
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=3),
    st.sampled_from(["", "", "/", " "]),
)


def listed(site, exclude=(), **options):
    return Project(site.config(**options), exclude).paths


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@given(st.lists(pattern, max_size=5), st.lists(pattern, max_size=3))
@example(["*", "!*/", "!*.py"], [])
@example(["*.o", "/*", "!/src/"], [])
@example(["lib/", "*.py"], ["!lib/"])
@example(["src/**", "!src/a.py"], [])
@example(["*.o", "!src/", "!lib"], [])
def test_gitignore_means_what_it_means_to_git(top, nested):
    with tempfile.TemporaryDirectory() as folder:
        texts = dict.fromkeys(TREE, "") | {".gitignore": "\n".join(top), "src/.gitignore": "\n".join(nested)}
        for name, text in texts.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        ours = Project(Config("test", Path(folder), None, {}), ()).paths
        subprocess.run(["git", "init", "-q", "--template=", folder], check=True, capture_output=True)
        listing = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
        assert ours == set(subprocess.check_output(listing, cwd=folder, text=True).split("\0")[:-1])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(st.one_of(st.binary(), st.text("ab*?[]!^-/\\# \n").map(str.encode)))
def test_no_gitignore_is_an_error(data):
    assert Patterns(read_lines(data)).ignores("a/b", False) in (True, False, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_gitignore_from_windows_reads_the_same(unconnected, encoding):
    text = "*.log\r\n!keep.log\r\ndonnées/\r\n".encode(encoding)
    unconnected.project.write({".gitignore": text, "a.log": "", "keep.log": "", "données/x": ""})
    assert listed(unconnected) == {".gitignore", "keep.log"}


def test_what_never_travels(unconnected):
    never = [".git/HEAD", "sub/.git", "env/pyvenv.cfg", "env/x.py", "c/conda-meta/history", "c/x.py"]
    never += ["__pycache__/a.pyc", "cluster.toml", "sub/cluster.toml", "other.toml", ".rankdeck/x"]
    never += ["out/.rankdeck-output", "out/model.pt", "second/a.py", "old/.rankdeck/transfer.lock", "old/a.py"]
    unconnected.project.write(dict.fromkeys([*never, "a.py", "sub/other.toml", "venv/notes.txt"], ""))
    os.mkfifo(unconnected.project / "pipe")
    config = unconnected.config(Node("a", local=True, workdir="second"))
    assert Project(config, ["!*"]).paths == {"a.py", "sub/other.toml", "venv/notes.txt"}


def test_a_venv_made_in_the_project_itself_does_not_travel(unconnected):
    unconnected.project.write(dict.fromkeys(["pyvenv.cfg", "bin/python", "lib/torch.py", "a.py", "src/lib/b.py"], ""))
    assert listed(unconnected, []) == {"a.py", "src/lib/b.py"}


def test_exclude_has_the_last_word(unconnected):
    unconnected.project.write({".gitignore": "data/\n!*.md", "data/x": "", "a.md": "", "a.py": ""})
    assert listed(unconnected, ["*.md", "!data/", ".*"]) == {"data/x", "a.py"}


def test_the_listing_follows_every_change(unconnected):
    unconnected.project.write({".gitignore": "x/\n.*", "s/x": "", "s/y": ""})
    assert listed(unconnected) == {"s/x", "s/y"}
    (unconnected.project / "s/x").unlink()
    unconnected.project.write({"s/x/z": ""})
    assert listed(unconnected) == {"s/y"}
    unconnected.project.write({".gitignore": "y\n.*"})
    assert listed(unconnected) == {"s/x/z"}


def test_only_changed_files_are_read_again(unconnected):
    def read():
        project = Project(unconnected.config(), ())
        contents = Contents(project, project.found)
        contents.read(lambda count: None)
        return contents

    unconnected.project.write({"big": bytes(2 << 20), "old": "1", "fresh": "1"})
    for name in ("big", "old"):
        os.utime(unconnected.project / name, (1e9, 1e9))
    first = read()
    assert "big" in first.unread
    # The same size and time, as `cp -p` or `rsync -t` can leave it.
    (unconnected.project / "new").write_text("2")
    (unconnected.project / "new").replace(unconnected.project / "old")
    os.utime(unconnected.project / "old", (1e9, 1e9))
    second = read()
    assert second.unread.keys() - {"fresh"} == {"old"}
    assert second.version != first.version


def test_a_large_project_names_its_biggest_files_and_a_pattern_that_excludes_them():
    sizes = {"train.py": 10, "data [v2]/a.bin": 400 << 20, "data [v2]/b.bin": 300 << 20}
    finding = large_project(sizes)
    assert finding.evidence.splitlines()[0].split(None, 2) == ["400.0", "MiB", "data [v2]/a.bin"]
    assert finding.fix.endswith('exclude = ["/data \\\\[v2]/"]')
    assert Patterns(["/data \\[v2]/"]).ignores("data [v2]", True)
    assert large_project({"train.py": 10}) is None


def test_a_sync_for_no_job_in_particular_serves_them_all(unconnected):
    jobs = [Job("x", (), ("a",), exclude=("docs/", "big/")), Job("y", (), ("a",), exclude=("docs/", "!data/"))]
    config = unconnected.config(Node("a"), Node("b"), jobs=jobs)
    assert scope(config, None, None) == (("a", "b"), ["docs/", "!data/"])
    assert scope(config, "x", None) == (("a",), ("docs/", "big/"))
