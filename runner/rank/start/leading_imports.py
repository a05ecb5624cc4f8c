"""Reads which of a script's first imports may be done ahead of time, without running the script."""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Sequence

PACKAGES = (
    *("torch", "torchvision", "transformers", "peft", "accelerate", "datasets", "trl"),
    *("huggingface_hub", "safetensors", "tokenizers", "einops"),
    *("numpy", "scipy", "sklearn", "pandas", "sympy", "PIL", "yaml", "tqdm", "psutil"),
)
"""The only packages that are imported ahead. test_warm_packages.py shows that each is the same in a fork."""
_TEST_SUITE = re.compile(r"\b_?test")
"""A package's own tests may set seeds and read the command line as they are imported."""
_LARGEST_SCRIPT = 1 << 20
_TRAINER = "rankdeck.runner.train"


def leading_imports(command: Sequence[str], folder: str) -> tuple[str, ...] | None:
    """The script's first imports of `PACKAGES` and the standard library, in order. None if there is no script.

    They end at any other import or statement, since that could change what a later import does.
    """
    if list(command[:2]) == ["-m", _TRAINER]:
        # It imports late, so that --help answers at once. Every optimizer's first step imports the second.
        return ("import torch", "import torch._dynamo")
    if not (paths := _sources(command, folder)):
        return None
    own, found = project_modules(first_path_entry(command, folder)), list[str]()
    for path in paths:
        for statement in _statements(path):
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                for name, text in _each_import(statement):
                    is_known = name in PACKAGES or name in sys.stdlib_module_names
                    if not is_known or name in own or _TEST_SUITE.search(text):
                        return tuple(found)
                    found += [] if name == "__future__" else [text]
            elif not _is_inert(statement):
                return tuple(found)
    return tuple(found)


def needs_packages(statements: Sequence[str]) -> bool:
    """Whether one of them imports something from outside the standard library."""
    return any(text.split()[1].partition(".")[0] not in sys.stdlib_module_names for text in statements)


def first_path_entry(command: Sequence[str], folder: str) -> str:
    """Where Python looks for modules first when it runs `command` in `folder`."""
    return folder if command[0] == "-m" else os.path.dirname(os.path.realpath(os.path.join(folder, command[0])))


def project_modules(folder: str) -> set[str]:
    """The top-level modules in `folder` that win over installed ones."""
    try:
        names = os.listdir(folder)
    except OSError:
        return set()
    files = {name.partition(".")[0] for name in names if name.endswith((".py", ".pyc", ".so"))}
    return files | {name for name in names if os.path.isfile(os.path.join(folder, name, "__init__.py"))}


def _sources(command: Sequence[str], folder: str) -> list[str]:
    """The files that Python runs for `command`, in their order."""
    if command[0] != "-m":
        return [path] if os.path.isfile(path := os.path.join(folder, command[0])) else []
    paths, path = [], folder
    for part in "".join(command[1:2]).split("."):
        path = os.path.join(path, part)
        paths.append(os.path.join(path, "__init__.py"))
    main = next(filter(os.path.isfile, (f"{path}/__main__.py", f"{path}.py")), None)
    return [*filter(os.path.isfile, paths), main] if main else []


def _statements(path: str) -> list[ast.stmt]:
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(file.read(_LARGEST_SCRIPT)).body
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        # Stands for code of which nothing is known.
        return [ast.Raise()]


def _each_import(statement: ast.Import | ast.ImportFrom) -> list[tuple[str, str]]:
    """The top-level package and the text of each import. A relative one has no package."""
    if isinstance(statement, ast.Import):
        return [(alias.name.partition(".")[0], f"import {alias.name}") for alias in statement.names]
    package = "" if statement.level else (statement.module or "").partition(".")[0]
    return [(package, f"from {statement.module} import {', '.join(alias.name for alias in statement.names)}")]


def _is_inert(statement: ast.stmt) -> bool:
    """Whether it is a docstring, or gives plain names a literal."""
    if isinstance(statement, ast.Assign) and all(isinstance(target, ast.Name) for target in statement.targets):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
