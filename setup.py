"""Compiles the library that ranks preload. All else about the package is in pyproject.toml.

It is built for the nodes, whatever machine this is, so one wheel serves every platform.
"""

import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SOURCE = Path("runner/rank/tunnel.c")
ARCHITECTURES = ("x86_64", "aarch64")
OLDEST_GLIBC = "2.17"


class BuildWithLibrary(build_py):
    def run(self):
        super().run()
        folder = SOURCE.parent if self.editable_mode else Path(self.build_lib, "rankdeck", SOURCE.parent)
        for architecture in ARCHITECTURES:
            compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{architecture}-linux-gnu.{OLDEST_GLIBC}"]
            options = ["-shared", "-fPIC", "-O2", "-s", "-Wall", "-Wextra", "-Werror"]
            output = folder / f"tunnel-{architecture}.so"
            subprocess.run([*compiler, *options, SOURCE, "-ldl", "-o", output], check=True)


setup(cmdclass={"build_py": BuildWithLibrary})
