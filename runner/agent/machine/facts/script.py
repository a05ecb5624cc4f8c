"""Reads a training script without running it: what it imports, and the choices in it that the doctor knows."""

import ast
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...base import places

_MOST_FILES = 200
_BRANCHES = (ast.If, ast.IfExp, ast.Try, ast.Match, ast.BoolOp, ast.For, ast.While, ast.With)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_KEYWORD_TRAITS = {
    "use_reentrant": "reentrant",
    "find_unused_parameters": "find-unused",
    "ddp_find_unused_parameters": "find-unused",
    "load_in_4bit": "quantised",
    "load_in_8bit": "quantised",
    "bf16": "bf16",
}


@dataclass(frozen=True)
class Script:
    """`required` modules are imported whatever happens, `optional` ones only perhaps; the project's own are in neither.

    `required` and `traits` give the place where each was first seen, as `train.py:12`.
    """

    required: dict[str, str] = field(default_factory=dict)
    optional: tuple[str, ...] = ()
    traits: dict[str, str] = field(default_factory=dict)


def module_files(module: str) -> tuple[str, ...]:
    """Where `python -m module` may find its code in the working folder."""
    stem = module.replace(".", "/")
    return f"{stem}.py", f"{stem}/__main__.py"


def read_script(workdir: str, command: tuple[str, ...], follow: bool) -> Script | None:
    """With `follow`, the project's modules that it imports are read too. None where there is no such source."""
    folder = places.expand(workdir)
    as_module = command[0] == "-m" and len(command) > 1
    for name in module_files(command[1]) if as_module else command[:1]:
        reader = _Reader(folder, folder if as_module else (folder / name).parent, follow)
        if reader.read(folder / name, certain=True):
            optional = sorted(reader.optional - reader.required.keys())
            return Script(reader.required, tuple(optional), reader.traits)
    return None


class _Reader:
    def __init__(self, workdir: Path, root: Path, follow: bool) -> None:
        self.required: dict[str, str] = {}
        self.optional: set[str] = set()
        self.traits: dict[str, str] = {}
        self._workdir, self._root, self._follow = workdir, root, follow
        self._seen: set[tuple[Path, bool]] = set()

    def read(self, path: Path, certain: bool) -> bool:
        if (path, certain) in self._seen or len(self._seen) >= _MOST_FILES:
            return False
        try:
            if not path.is_file() or path.stat().st_size > 1 << 20:
                return False
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            return False
        is_entry = not self._seen
        self._seen.add((path, certain))
        name = path.relative_to(self._workdir) if path.is_relative_to(self._workdir) else path
        for node, in_branch, in_function in _walk(tree, is_entry):
            place = f"{name}:{getattr(node, 'lineno', 1)}"
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._note_import(node, path, place, certain and not in_branch and not in_function)
            elif trait := _trait(node, certain and not in_branch):
                self.traits.setdefault(trait, place)
        return True

    def _note_import(self, node: ast.Import | ast.ImportFrom, path: Path, place: str, certain: bool) -> None:
        root, modules = self._root, [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            modules = [".".join(filter(None, (node.module, name))) for name in modules]
            if node.level:
                root = path.parents[min(node.level, len(path.parents)) - 1]
        for parts in (module.split(".") for module in modules):
            top = root / parts[0]
            if getattr(node, "level", 0) or os.path.isdir(top) or os.path.exists(f"{top}.py"):
                for depth in range(1, len(parts) + 1 if self._follow else 0):
                    inner = root.joinpath(*parts[:depth])
                    self.read(inner / "__init__.py", certain)
                    self.read(inner.with_name(f"{inner.name}.py"), certain)
            elif parts[0] in sys.stdlib_module_names or parts[0] == "__main__":
                continue
            elif certain:
                self.required.setdefault(parts[0], place)
            else:
                self.optional.add(parts[0])


def _walk(tree: ast.AST, is_entry: bool) -> Iterator[tuple[ast.AST, bool, bool]]:
    """Every node in source order, with whether it lies in a branch and in a function."""
    waiting = [(tree, False, False)]
    while waiting:
        node, in_branch, in_function = waiting.pop()
        yield node, in_branch, in_function
        in_branch |= isinstance(node, _BRANCHES) and not (is_entry and _is_main_guard(node))
        in_function |= isinstance(node, _FUNCTIONS)
        waiting += [(child, in_branch, in_function) for child in reversed(list(ast.iter_child_nodes(node)))]


def _is_main_guard(node: ast.AST) -> bool:
    if not isinstance(node, ast.If) or not isinstance(node.test, ast.Compare) or node.orelse:
        return False
    return _name(node.test.left) == "__name__" and isinstance(node.test.ops[0], ast.Eq)


def _name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def _constant(node: ast.AST) -> object:
    return node.value if isinstance(node, ast.Constant) else None


def _trait(node: ast.AST, unconditional: bool) -> str | None:
    if isinstance(node, ast.Call) and _name(node.func) == "init_process_group" and unconditional:
        backends = [*node.args[:1], *(word.value for word in node.keywords if word.arg == "backend")]
        named = [_constant(backend) for backend in backends]
        return "nccl" if "nccl" in named else "gloo-group" if "gloo" in named else None
    if isinstance(node, ast.keyword):
        if node.arg == "device_map":
            fixed = all(isinstance(part, ast.Constant | ast.Dict) for part in ast.walk(node.value))
            return "fixed-device-map" if fixed and _constant(node.value) not in ("cpu", "cuda") else None
        return _KEYWORD_TRAITS.get(node.arg or "") if _constant(node.value) is True else None
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return "gloo" if node.value == "gloo" else "cuda" if node.value.startswith(("cuda", "nccl")) else None
    if isinstance(node, ast.Attribute):
        if node.attr == "path" and _name(node.value) == "sys":
            return "sys-path"
        return {"cuda": "cuda", "accelerator": "cuda", "is_available": "asks-for-gpu"}.get(node.attr)
    return None
