"""Does a script's imports ahead of time, and renews in each forked rank what a fresh one would have had of its own."""

from __future__ import annotations

import _thread
import contextlib
import gc
import os
import random
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Collection, Iterator
from typing import Any

from .installed_packages import module_files

_GPU_DEVICE = re.compile(r"/dev/(nvidia|dxg|kfd|dri/)")
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
_INSTALLED = re.compile(r"/(?:site|dist)-packages/(\w*)")
_STANDARD_LIBRARY = f"{os.path.dirname(os.__file__)}/"
_GENERATED_BY_TORCH = "_remote_module_non_scriptable"
_CUDA_PATIENCE = 60


class WarmImports:
    """`done` are the statements that have run, and `output` is what they printed.

    `looked_for` are the top-level modules that they asked for, also in vain.
    """

    def __init__(self) -> None:
        self.done: list[str] = []
        self.output = b""
        self.looked_for: set[str] = set()
        self.own_descriptors: set[str] = set()
        """Those that the caller opens during an import."""
        self._generators: list[Any] = []
        self._temporary_folders: list[str] = []

    def run(self, statement: str, trusted: Collection[str]) -> str:
        """Run an import. Returns why it must be left to the rank, or nothing.

        A listed package may pull in another that happens to be installed. Only `trusted` ones may come along.
        """
        modules, descriptors = set(sys.modules), _descriptors()
        sys.meta_path.insert(0, self)
        with _captured() as printed:
            try:
                exec(statement, {"__name__": "__main__"})
            except BaseException as error:
                return f"it raises {error!r}"
            finally:
                sys.meta_path.remove(self)
        for name, path in module_files().items():
            if name not in modules and name != _GENERATED_BY_TORCH and not _is_trusted(path, trusted):
                return f"it loads {path}"
        if trace := self._trace_left(descriptors):
            return trace
        self.done.append(statement)
        self.output += printed[0]
        return ""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        """Take note of each import, as the first finder of `sys.meta_path`."""
        self.looked_for.add(name.partition(".")[0])

    def _trace_left(self, descriptors: set[tuple[str, str]]) -> str:
        """What an import has left that a fork loses or must not share. It depends on the package's build."""
        opened = [path for number, path in _descriptors() - descriptors if number not in self.own_descriptors]
        with open("/proc/self/maps", errors="replace") as maps:
            if device := _GPU_DEVICE.search(" ".join([*opened, maps.read()])):
                return f"it opens a GPU ({device[0]})"
        if opened:
            return f"it keeps {opened[0]} open"
        return "it starts a thread" if _thread._count() or _has_native_threads() else ""

    def finish(self) -> None:
        """Find the generators and temporary folders that the imports have made, and freeze all their objects."""
        kinds: tuple[type, ...] = (random.Random,)
        if numpy_random := sys.modules.get("numpy.random"):
            kinds += (numpy_random.BitGenerator,)
        gc.unfreeze()
        for each in gc.get_objects():
            if issubclass(type(each), kinds):
                self._generators.append(each)
            elif type(each) is tempfile.TemporaryDirectory:
                self._temporary_folders.append(each.name)
        gc.freeze()

    def renew(self) -> None:
        """In a forked rank: draw anew what the imports drew, and correct what they took from the working folder."""
        for generator in self._generators:
            if isinstance(generator, random.Random):
                generator.seed()
            else:
                generator.state = type(generator)().state
        modules: dict[str, Any] = sys.modules
        if torch := modules.get("torch"):
            # Not `torch.seed`, which would also give every GPU this seed.
            torch.default_generator.seed()
        if (dynamo := modules.get("torch._dynamo.config")) and "TORCH_COMPILE_DEBUG_DIR" not in os.environ:
            dynamo.debug_dir_root = os.path.abspath("torch_compile_debug")
        # `datasets` uses the second, a fork of the first.
        for process in filter(None, map(modules.get, ("multiprocessing.process", "multiprocess.process"))):
            process.current_process().authkey, process.ORIGINAL_DIR = os.urandom(32), os.getcwd()
        # An earlier rank has removed them as it ended.
        for folder in self._temporary_folders:
            os.makedirs(folder, mode=0o700, exist_ok=True)

    def remove_temporary_folders(self) -> None:
        for folder in self._temporary_folders:
            shutil.rmtree(folder, ignore_errors=True)


def has_own_start_up_code() -> bool:
    """Whether the user has Python run code at each start. A fork would skip it, and it may set a seed, for one."""
    files = module_files()
    return any(name in files and not _is_trusted(files[name], ()) for name in ("sitecustomize", "usercustomize"))


def _is_trusted(path: str, trusted: Collection[str]) -> bool:
    installed = _INSTALLED.search(path)
    return installed[1] in trusted if installed else path.startswith(_STANDARD_LIBRARY)


def cuda_problem() -> str:
    """Why CUDA does not start in a fork of this process, or nothing. Only a throwaway child shows that for sure."""
    torch: Any = sys.modules.get("torch")
    if not torch or not (torch.version.cuda or torch.version.hip):
        return ""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        signal.alarm(_CUDA_PATIENCE)
        try:
            torch.cuda.init()
            torch.cuda.get_device_properties(0)
        except BaseException as error:
            os.write(writing, f"{type(error).__name__}: {error}"[:500].encode(errors="replace"))
        os._exit(0)
    os.close(writing)
    with open(reading, errors="replace") as said:
        problem = said.read()
    return "the trial was killed" if os.waitpid(child, 0)[1] else problem


@contextlib.contextmanager
def _captured() -> Iterator[list[bytes]]:
    """Afterwards the list holds what was written to standard output and error meanwhile."""
    printed, original = list[bytes](), os.dup(1)
    # Not os.memfd_create, which conda's Python may lack. Without `dir`, tempfile would settle on its folder too soon.
    with tempfile.TemporaryFile(dir=os.path.dirname(__file__)) as file:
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
