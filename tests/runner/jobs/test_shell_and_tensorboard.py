import subprocess

import pytest

from rankdeck.runner.config import Config, Node
from rankdeck.runner.jobs.shell import shell_argv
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
