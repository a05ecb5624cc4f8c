"""Finds the Python that trains. SSH runs no conda or venv activation, so PATH alone would miss it."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ..base import places
from ..model.readings import Python

CONDA_FOLDERS = ("miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba", "miniconda", ".conda")
# Reads torch's version from its file, since importing torch takes seconds.
_DESCRIBE = """
import importlib.util, re, sys
if sys.path[0] == "": del sys.path[0]
spec, torch = importlib.util.find_spec("torch"), "-"
if spec and spec.origin:
    torch = re.search("__version__ = .([^'\\"]+)", open(spec.origin[:-11] + "version.py").read()).group(1)
print("\\n%d.%d.%d" % sys.version_info[:3], torch)
"""


def training_python(configured: str | None, workdir: str, project: str) -> Python:
    """The configured Python; else the first that has torch; else the agent's own."""
    folder = places.expand(workdir)
    if configured:
        if "/" not in configured:
            return describe(shutil.which(configured) or configured, "cluster.toml")
        return describe(str(folder / os.path.expanduser(configured)), "cluster.toml")
    found = (python for python in _installed(folder, project) if python.torch)
    return next(found, None) or describe(sys.executable, "the system")


def _installed(workdir: Path, project: str) -> Iterator[Python]:
    seen = set()
    for path, source in _candidates(workdir, project):
        if path not in seen and os.access(path, os.X_OK):
            seen.add(path)
            yield describe(path, source)


def describe(path: str, source: str) -> Python:
    try:
        answer = subprocess.run(
            [path, "-c", _DESCRIBE], capture_output=True, text=True, errors="replace", timeout=30, check=True
        )
        version, torch = answer.stdout.split()[-2:]
    except OSError as error:
        return Python(path, source, error=error.strerror)
    except subprocess.CalledProcessError as error:
        return Python(path, source, error=error.stderr.strip()[-300:] or f"exit status {error.returncode}")
    except (subprocess.TimeoutExpired, ValueError):
        return Python(path, source, error="it does not answer as a Python does")
    return Python(path, source, version, None if torch == "-" else torch)


def _candidates(workdir: Path, project: str) -> Iterator[tuple[str, str]]:
    home = Path.home()
    yield f"{places.environment_folder(project)}/bin/python", "rankdeck setup"
    for name in (".venv", "venv", "env"):
        yield f"{workdir / name}/bin/python", "the project's venv"
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            yield f"{prefix}/bin/python", "the active environment"
    if sys.prefix != sys.base_prefix:
        yield sys.executable, "rankdeck's own venv"
    for environment in _conda_environments(workdir, project):
        yield f"{environment}/bin/python", "conda"
    for name in ("python", "python3"):
        if path := shutil.which(name):
            yield path, "PATH"
    yield sys.executable, "the system"
    for pattern in ("*/pyvenv.cfg", ".virtualenvs/*/pyvenv.cfg", ".venvs/*/pyvenv.cfg", "*venvs/*/pyvenv.cfg"):
        for marker in sorted(home.glob(pattern)):
            yield f"{marker.parent}/bin/python", "a venv in the home folder"
    for path in _login_shell_pythons():
        yield path, "the login shell's PATH"


def _conda_environments(workdir: Path, project: str) -> list[Path]:
    """The conda environments to try: those named after the project, then other named ones, then the bases."""
    bases = [parent / name for parent in (Path.home(), Path("/opt")) for name in (*CONDA_FOLDERS, "conda")]
    named = [environment for base in bases for environment in sorted(base.glob("envs/*"))]
    with contextlib.suppress(OSError, ValueError):
        named += map(Path, (Path.home() / ".conda/environments.txt").read_text().splitlines())
    wanted = {project}
    with contextlib.suppress(OSError, ValueError):
        wanted.update(re.findall(r"^name:\s*(\S+)", (workdir / "environment.yml").read_text(), re.MULTILINE))
    return sorted(named + bases, key=lambda environment: (environment.name not in wanted, environment in bases))


def _login_shell_pythons() -> list[str]:
    """The Pythons that the user's rc files put on PATH. They are tried last, because this runs those files."""
    command = [os.environ.get("SHELL") or "sh", "-l", "-i", "-c", "which python python3"]
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=5, start_new_session=True
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"^/.*/python3?$", answer.stdout, re.MULTILINE)
