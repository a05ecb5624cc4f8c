"""Does a script's imports ahead of time, and notices one that a fork would not repeat faithfully."""

from __future__ import annotations

import _thread
import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

_PER_RANK = re.compile(
    r"(LOCAL_|NODE_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|(TORCHELASTIC|RANKDECK)_.*"
    r"|(GLOO|NCCL)_SOCKET_.*"
)
_GPU_DEVICE = re.compile(r"/dev/(nvidia|dxg|kfd|dri/)")
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
_INSTALLED = re.compile(r"/(site|dist)-packages/")


class LeftToTheRank(BaseException):
    """An import must happen in the rank itself. No `except Exception` of a package's swallows it."""


class WarmImports:
    """`looked_for` are the top-level modules that were asked for, also in vain. `output` is what was printed."""

    def __init__(self, library: str) -> None:
        self.done: list[str] = []
        self.output = b""
        self.looked_for: set[str] = set()
        self.is_spoilt = False
        self.own_descriptors: set[str] = set()
        """Those that the caller opens during an import."""
        self._roots = (f"{library}/", f"{os.path.dirname(os.__file__)}/")
        self._objections: list[str] = []

    def attempt(self, statement: str) -> str:
        """Run an import. Returns why it is left to the rank, or nothing. `is_spoilt` if it has left traces by then."""
        modules, descriptors, looked_for = set(sys.modules), _descriptors(), set(self.looked_for)
        with self._watching(), _captured() as printed:
            try:
                exec(statement, {"__name__": "__main__"})
            except BaseException as error:
                self._objections.append(str(error) if isinstance(error, LeftToTheRank) else f"it raises {error!r}")
        if objection := next(iter(self._objections), None) or self._trace_left(descriptors):
            self.is_spoilt, self.looked_for = modules != set(sys.modules), looked_for
            return objection
        self.done.append(statement)
        self.output += printed[0]
        return ""

    def _trace_left(self, descriptors: set[tuple[str, str]]) -> str:
        """What an import has left that ranks must not share, or that a fork loses."""
        opened = [path for number, path in _descriptors() - descriptors if number not in self.own_descriptors]
        with open("/proc/self/maps", errors="replace") as maps:
            if device := _GPU_DEVICE.search(" ".join([*opened, maps.read()])):
                return f"it opens a GPU ({device[0]})"
        if opened:
            return f"it keeps {opened[0]} open"
        return "it starts a thread" if _thread._count() or _has_native_threads() else ""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """As the first of `sys.meta_path`: lets only installed modules through."""
        self.looked_for.add(name.partition(".")[0])
        later: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: ModuleSpec | None = next(filter(None, specs), None)
        for place in ([spec.origin] if spec.has_location else spec.submodule_search_locations or ()) if spec else ():
            if os.path.exists(str(place)) and not (_INSTALLED.search(str(place)) or str(place).startswith(self._roots)):
                self._objections.append(f"it loads {place}, which is not installed")
                raise LeftToTheRank(self._objections[-1])
        return spec

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Take note of reads of what differs from rank to rank, or from run to run."""
        objections, environ, argv = self._objections, type(os.environ), sys.argv

        class Environment(environ):  # type: ignore[valid-type, misc]
            def __getitem__(self, name: str) -> Any:
                if _PER_RANK.fullmatch(name) and name not in present:
                    objections.append(f"it reads {name}")
                return super().__getitem__(name)

        class Arguments(list[str]):
            def __getitem__(self, index: Any) -> Any:
                objections.extend(["it reads sys.argv"] if index != 0 else [])
                return super().__getitem__(index)

            def __iter__(self) -> Iterator[str]:
                objections.append("it reads sys.argv")
                return super().__iter__()

            def __contains__(self, word: object) -> bool:
                return word in list(iter(self))

            def __len__(self) -> int:
                return sum(1 for _ in self)

        present = set(os.environ)
        os.environ.__class__, sys.argv = Environment, Arguments(argv)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            os.environ.__class__, sys.argv = environ, argv
            sys.meta_path.remove(self)


@contextlib.contextmanager
def _captured() -> Iterator[list[bytes]]:
    """Afterwards the list holds what was written to standard output and error meanwhile."""
    printed, original = list[bytes](), os.dup(1)
    with open(os.memfd_create("output"), "w+b") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
        try:
            yield printed
        finally:
            for stream in (1, 2):
                os.dup2(original, stream)
            os.close(original)
            file.seek(0)
            printed.append(file.read())


def _descriptors() -> set[tuple[str, str]]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return found


def _has_native_threads() -> bool:
    """OpenMP's pool, for one, would hang a forked child."""

    def count() -> int:
        names = []
        for task in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm", errors="replace") as name:
                names.append(name.read().strip())
        return sum(name not in _HARMLESS_THREADS for name in names)

    # OpenBLAS ends its threads at a fork, and starts them again when it needs them.
    if count() > 1:
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    return count() > 1
