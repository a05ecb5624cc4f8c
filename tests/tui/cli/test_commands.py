"""What all commands have in common, and those that need no cluster."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import typer

from rankdeck.tui.cli import app as cli


@pytest.fixture
def rankdeck(tmp_path):
    def run(*words, input=""):
        command = [sys.executable, "-m", "rankdeck.tui", *words]
        result = subprocess.run(
            command, cwd=tmp_path, input=input, capture_output=True, text=True, start_new_session=True
        )
        assert "Traceback" not in result.stderr
        return result

    return run


def test_every_command_has_an_example_that_parses():
    cli.register_commands()
    commands = typer.main.get_command(cli.app).commands
    assert len(commands) == len(cli.COMMANDS)
    for name, command in commands.items():
        example, program, used, *words = shlex.split(command.epilog)
        assert (example, program, used) == ("Example:", "rankdeck", name)
        command.make_context(name, words)


@pytest.mark.parametrize(
    ("config", "words", "said"),
    [
        (None, ["run"], "rankdeck init"),
        (None, ["runs", "-c", "gone.toml"], "Cannot read"),
        (None, [], "needs a terminal"),
        (None, ["explain", "gone.log"], "Cannot read gone.log"),
        ('wrokdir = "x"', ["status"], "Did you mean `workdir`?"),
        ("", ["run"], "has no job"),
        ("", ["stop"], "no run yet"),
        ('[jobs.train]\ncommand = "x.py"', ["run", "trian"], "Did you mean `train`?"),
        ('[jobs.train]\ncommand = "x.py"', ["run", "train", "extra"], "after --"),
        ('[jobs.train]\ncommand = "x.py"', ["run", "--nodes", "b"], "no node `b`"),
        ('[jobs.train]\ncommand = "x.py"', ["--readonly", "run"], "--readonly forbids"),
    ],
)
def test_bad_usage_exits_2_with_the_fix(rankdeck, tmp_path, config, words, said):
    if config is not None:
        (tmp_path / "cluster.toml").write_text(f"[nodes.a]\nlocal = true\n{config}")
    result = rankdeck(*words)
    assert (result.returncode, result.stdout) == (2, "") and said in result.stderr


def test_explain_reads_standard_input_with_no_config(rankdeck):
    failed = rankdeck("explain", "--json", input="RuntimeError: received 0 items of ancdata\n")
    assert (failed.returncode, json.loads(failed.stdout)["findings"][0]["id"]) == (1, "fd-limit")
    assert rankdeck("explain", "-", input="step 1 loss 2.0\n").returncode == 0


@pytest.mark.torch
@pytest.mark.slow
def test_the_demo_trains_on_two_nodes_and_prints_where_there_is_no_terminal(rankdeck):
    result = rankdeck("demo")
    assert result.returncode == 0 and "2 ranks on first, second" in result.stderr
    losses = [float(loss) for loss in re.findall(r"step \d+/\d+  loss (\S+)", result.stdout)]
    assert losses[-1] < losses[0] / 2
