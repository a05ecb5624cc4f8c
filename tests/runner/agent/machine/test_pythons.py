"""Finding the Python that has torch."""

import subprocess
import sys

import pytest

from rankdeck.runner.agent.machine import pythons


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    # As on a node, the agent's own Python is a bare one.
    monkeypatch.setattr(sys, "prefix", sys.base_prefix)
    monkeypatch.setattr(sys, "executable", environment(tmp_path / "deep/bare", None))
    return tmp_path


def environment(folder, torch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    if torch:
        package = next(folder.glob("lib/*/site-packages")) / "torch"
        package.mkdir()
        (package / "__init__.py").write_text("raise SystemExit('torch must not be imported')")
        (package / "version.py").write_text(f"__version__ = '{torch}'\n")
    return str(folder / "bin/python")


def found():
    python = pythons.training_python(None, "~/work", "proj")
    return python.torch, python.source


def test_the_nearest_environment_with_torch_wins(home):
    assert found() == (None, "the system")
    environment(home / "odd/place", "2.1.0")
    (home / ".profile").write_text("echo Welcome; PATH=~/odd/place/bin:$PATH\n")
    assert found() == ("2.1.0", "the login shell's PATH")
    environment(home / "miniconda3/envs/a", None)
    environment(home / "miniconda3/envs/b", "2.2.0")
    assert found() == ("2.2.0", "conda")
    environment(home / "miniconda3/envs/proj", "2.3.0")
    assert found() == ("2.3.0", "conda")
    environment(home / "work/.venv", "2.4.0+cu124")
    assert found() == ("2.4.0+cu124", "the project's venv")


def test_a_configured_python_is_taken_or_its_fault_named(home):
    path = environment(home / "mine", None)
    assert pythons.training_python("~/mine/bin/python", "~/work", "proj").path == path
    assert "No such file" in pythons.training_python("~/gone/bin/python", "~/work", "proj").error
