import os
import subprocess

import pytest

from rankdeck.runner.config import Config, Node
from rankdeck.runner.jobs.execute import shell_argv
from rankdeck.runner.runs.tensorboard import events_folder

TRAINER = ("-m", "rankdeck.runner.train")


@pytest.mark.parametrize("folder", ["final project", "it's $(here)"])
@pytest.mark.parametrize("local", [False, True])
def test_the_shell_starts_in_the_projects_folder(tmp_path, folder, local):
    (tmp_path / folder).mkdir()
    shell = tmp_path / "shell"
    shell.write_text("#!/bin/sh\npwd\n")
    shell.chmod(0o755)
    node = Node("a", local, "dev@box:2222", folder if local else f"~/{folder}")
    argv = shell_argv(Config("p", tmp_path, None, {"a": node}), "a")
    if not local:
        assert argv[:-1] == ["ssh", "-t", "-l", "dev", "-p", "2222", "--", "box"]
        argv = ["sh", "-c", argv[-1]]
    env = {"SHELL": str(shell), "PATH": "/usr/bin:/bin"}
    assert subprocess.check_output(argv, cwd=tmp_path, env=env, text=True) == f"{tmp_path / folder}\n"


def test_the_training_python_comes_before_what_bashs_own_files_put_on_the_path(tmp_path):
    (tmp_path / ".profile").write_text("PATH=/from/profile:/usr/bin:/bin")
    (tmp_path / ".bashrc").write_text("PATH=/conda/bin:$PATH")
    argv = shell_argv(Config("p", tmp_path, None, {"a": Node("a", local=True)}), "a", "/my env/bin/python")
    env = {"SHELL": "/bin/bash", "PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    ours, theirs = os.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs, "rb") as terminal:
        keyboard.write(b"echo $PATH; exit\n")
        printed = subprocess.check_output(argv, stdin=terminal, stderr=terminal, env=env, start_new_session=True)
    assert printed == b"/my env/bin:/conda/bin:/from/profile:/usr/bin:/bin\n"


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        (TRAINER, "output/tensorboard"),
        ((*TRAINER, "--output", "a", "--output=my runs"), "my runs/tensorboard"),
        (("train.py", "--output", "a"), "."),
    ],
)
def test_where_tensorboard_looks(command, folder):
    assert events_folder(command) == folder
