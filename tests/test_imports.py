"""The import rules of docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["agent", "config", "nodes", "doctor", "jobs"]
# Shared words with no layer of their own: a finding is also what an error carries.
EVERYWHERE = (
    "rankdeck.runner.errors",
    "rankdeck.runner.text",
    "rankdeck.runner.tasks",
    "rankdeck.runner.doctor.finding",
)


def imports(folder):
    """Pairs of a file under `folder` and the full name of something that it imports."""
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        package = ("rankdeck", *path.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                yield from ((path, ".".join(filter(None, [*base, node.module, a.name]))) for a in node.names)


def breaches(folder, is_forbidden):
    return [f"{path.relative_to(ROOT)}: {name}" for path, name in imports(folder) if is_forbidden(f"{name}.")]


def test_the_runner_draws_nothing():
    assert not breaches("runner", lambda name: name.startswith(("rankdeck.tui.", "textual.", "rich.", "typer.")))


def test_the_agent_needs_only_the_standard_library_psutil_and_pynvml():
    allowed = (*(f"{name}." for name in sys.stdlib_module_names), "psutil.", "pynvml.", "rankdeck.runner.agent.")
    assert not breaches("runner/agent", lambda name: not name.startswith(allowed))


@pytest.mark.parametrize("package", ["rank", "train"])
def test_what_is_shipped_to_the_training_python_stands_alone(package):
    own = f"rankdeck.runner.{package}."
    assert not breaches(f"runner/{package}", lambda name: name.startswith("rankdeck.") and not name.startswith(own))


@pytest.mark.parametrize("folder", ["tui", *(f"runner/{layer}" for layer in LAYERS)])
def test_nothing_else_imports_torch(folder):
    with_torch = ("torch.", "rankdeck.runner.train.")
    assert not breaches(folder, lambda name: name.startswith(with_torch))


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_data_goes_one_way(layer):
    above = tuple(f"rankdeck.runner.{name}." for name in LAYERS[LAYERS.index(layer) + 1 :])
    # The config checks hosts with the parser that dials them.
    exempt = (*EVERYWHERE, "rankdeck.runner.nodes.ssh.target.")
    assert not breaches(f"runner/{layer}", lambda name: name.startswith(above) and not name.startswith(exempt))


def test_the_doctor_does_not_talk_to_nodes():
    talking = ("asyncio.", "asyncssh.", "subprocess.", "rankdeck.runner.nodes.cluster.", "rankdeck.runner.nodes.agent.")
    assert not breaches("runner/doctor", lambda name: name.startswith(talking))


def test_a_command_with_only_text_and_flags_does_not_load_pydantic(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "rankdeck.tui", "stop", "train", "--now"]
    shown = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert "There is no cluster.toml" in shown.stderr and "pydantic" not in shown.stderr


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rankdeck.tui", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"textual", "asyncssh", "torch"}
