"""What all commands have in common, and those that need no cluster."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from rankdeck.tui.cli import app as cli

ROOT = Path(__file__).parents[3]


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


def test_every_command_has_an_example_that_parses_and_is_documented():
    cli.register_commands()
    commands = typer.main.get_command(cli.app).commands
    manual = (ROOT / "docs/commands.md").read_text()
    assert len(commands) == len(cli.COMMANDS)
    for name, command in commands.items():
        example, program, used, *words = shlex.split(command.epilog)
        assert (example, program, used) == ("Example:", "rankdeck", name)
        command.make_context(name, words)
        assert re.search(rf"[`,] ?{name}\b", manual), name


def test_the_manual_has_every_flag_and_no_other():
    """A command's row lists its flags, or links to the page that does."""
    cli.register_commands()
    rows = [row for row in (ROOT / "docs/commands.md").read_text().splitlines() if row.startswith("| `")]
    for name, command in typer.main.get_command(cli.app).commands.items():
        row = next(row for row in rows if re.search(rf"`{name}\b", row.partition("` | ")[0]))
        usage = re.search(rf"`{name}\b[^`]*", row)[0]
        options = [set(param.opts) for param in command.params if param.opts[0].startswith("-")]
        listed = set(re.findall(r"--?[a-z][\w-]*", usage))
        assert listed <= set().union(*options), name
        pages = "".join((ROOT / "docs" / page).read_text() for page in re.findall(r"\]\((\w+\.md)", row))
        described = listed | {"-c"} | (set() if listed else set(re.findall(r"--[a-z][\w-]*", pages)))
        assert [option for option in options if not option & described] == [], name


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples/README.md"]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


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
