"""What a node has to build an environment with, and what it has built."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..machine.pythons import CONDA_FOLDERS
from . import builds
from .builds import Build

_PROBE = """
import importlib.util, sys, venv
print("%d.%d.%d" % sys.version_info[:3], getattr(importlib.util.find_spec("ensurepip"), "has_location", False))
"""


@dataclass(frozen=True)
class Interpreter:
    """Debian's Python can make a venv, but has no pip to put in it without the package python3-venv."""

    path: str
    version: str
    brings_pip: bool = True


@dataclass(frozen=True)
class BuildTools:
    """What a node can build with, and has built. `interpreters` are best first; `active` is the build that trains."""

    interpreters: tuple[Interpreter, ...] = ()
    uv: str | None = None
    conda: str | None = None
    builds: tuple[Build, ...] = ()
    active: str | None = None


def survey(project: str) -> BuildTools:
    home = Path.home()
    personal = [home / folder for folder in (".local/bin", "bin", ".cargo/bin")]
    bases = [parent / name / "bin" for parent in (home, Path("/opt")) for name in (*CONDA_FOLDERS, "conda")]
    return BuildTools(
        interpreters=tuple(_interpreters(personal, bases)),
        uv=_program(["uv"], personal),
        conda=_program(["micromamba", "mamba", "conda"], [*personal, *bases]),
        builds=builds.whole_builds(project),
        active=builds.active_name(project),
    )


def _program(names: Iterable[str], folders: Iterable[Path]) -> str | None:
    """SSH reads no rc file, so PATH alone would miss what the user installed."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), *map(str, folders)])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def _interpreters(personal: list[Path], conda_bases: list[Path]) -> Iterator[Interpreter]:
    home = Path.home()
    managed = [*home.glob(".local/share/uv/python/*/bin"), *home.glob(".pyenv/versions/3*/bin")]
    folders = [Path("/usr/bin"), Path("/usr/local/bin"), *personal, *sorted(managed), *conda_bases]
    paths = [path for folder in folders for path in (folder / "python3", *sorted(folder.glob("python3.1[0-9]")))]
    # Resolved, so that no environment depends on a venv that the user may delete.
    for path in dict.fromkeys(str(path.resolve()) for path in (*paths, Path(sys.executable))):
        try:
            answer = subprocess.run([path, "-I", "-S", "-c", _PROBE], capture_output=True, timeout=30, check=True)
            version, brings_pip = answer.stdout.decode().split()
        except (OSError, ValueError, subprocess.SubprocessError):
            continue
        yield Interpreter(path, version, brings_pip == "True")
