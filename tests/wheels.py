"""Wheels for the tests of setup: tiny ones made here, and real ones from the index."""

import subprocess
import sys
import zipfile
from pathlib import Path

import tomli


def make_wheel(folder, name, version, requires=(), python=None, code="", padding=0):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    metadata += [f"Requires-Python: {python}"] if python else []
    files = {
        f"{name}/__init__.py": f"from .version import __version__\n{code}",
        f"{name}/version.py": f"__version__ = '{version}'\n",
        f"{name}/padding": "x" * padding,
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return path


def download_wheels(folder):
    """Real wheels of all that the built-in trainer needs, with the torch that the tests use."""
    checkout = Path(__file__).parents[1]
    project = tomli.loads((checkout / "pyproject.toml").read_text())["project"]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "-c", checkout / "constraints.txt", "-d", folder]
    subprocess.run([*pip, "numpy", *project["optional-dependencies"]["train"]], check=True, capture_output=True)
