"""Projects whose folders have the same name, clones of one project, and renamed folders. The node is local."""

import shutil
import subprocess
import sys

import pytest

from rankdeck.runner.config import load_config
from rankdeck.runner.config.identity import remember

CONFIG = f"""[nodes.a]
local = true
python = "{sys.executable}"
workdir = "{{workdir}}"
[jobs.train]
command = "train.py"
launcher = "env"
"""
WAITING = "import time; time.sleep(120)\n"


def rankdeck(folder, *words):
    command = [sys.executable, "-m", "rankdeck.tui", *words]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, " ".join(done.stdout.split())


@pytest.fixture
def make(tmp_path):
    def make(place, script=WAITING):
        (folder := tmp_path / place).mkdir(parents=True)
        (folder / "cluster.toml").write_text(CONFIG.format(workdir=tmp_path / "node"))
        (folder / "train.py").write_text(script)
        return folder

    return make


@pytest.mark.slow
def test_a_namesake_is_kept_out_while_a_clone_and_the_renamed_folder_see_the_run(make, tmp_path):
    first, clone, other = make("a/proj"), make("b/proj"), make("c/proj", "print('other')")
    assert rankdeck(first, "run", "-d")[0] == 0
    try:
        for command in ("sync", "run", "status"):
            status, output = rankdeck(other, command)
            assert status != 0 and 'name = "proj-' in output, output
        assert rankdeck(other, "stop")[0] == 1
        assert (tmp_path / "node/train.py").read_text() == WAITING
        assert "already running" in rankdeck(clone, "run")[1]
        renamed = first.rename(tmp_path / "renamed")
        assert "already running" in rankdeck(renamed, "run")[1]
        assert rankdeck(renamed, "sync")[0] == 0
        assert (renamed / "cluster.toml").read_text().startswith('name = "proj"\n\n[nodes.a]')
    finally:
        assert rankdeck(clone, "stop")[0] == 0


def test_a_folder_with_other_code_joins_by_its_git_history_or_by_the_users_word(make, tmp_path):
    first, other = make("a/proj"), make("c/proj", "print('other')")
    git = ["git", "-C", first, "-c", "user.name=t", "-c", "user.email=t@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"], ["clone", ".", tmp_path / "b/proj"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    (tmp_path / "b/proj/train.py").write_text("print('edited')")
    assert [rankdeck(folder, "sync")[0] for folder in (first, tmp_path / "b/proj", other)] == [0, 0, 1]
    assert rankdeck(other, "sync", "--same-project")[0] == rankdeck(other, "sync")[0] == 0
    assert not subprocess.check_output([*git, "status", "--short"])


def test_a_copy_goes_by_its_own_name_and_a_moved_folder_by_its_old_one(make, tmp_path):
    remember(first := make("proj"))
    copy = shutil.copytree(first, tmp_path / "experiment")
    assert load_config(copy).name == "experiment"
    remember(copy)
    moved = first.rename(tmp_path / "moved")
    remember(make("proj"))
    assert [load_config(folder).name for folder in (copy, moved)] == ["experiment", "proj"]
    (moved / ".rankdeck/project.json").write_text("[")
    assert load_config(moved).name == "moved"
