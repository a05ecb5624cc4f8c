"""Finds the files that make up the project."""

import functools
import os
import stat
from collections.abc import Collection, Sequence
from pathlib import Path

from ..agent.model.file_names import is_checkpoint, series
from ..agent.sync import files
from ..config import Config
from ..config.ignore import Patterns, read_lines
from ..errors import RankdeckError

LEAVE_IT_OUT = "list it in .gitignore or in the job's `exclude`"
_SENT, _KEPT, _IGNORED = "sent", "kept", "ignored"
# After `python -m venv .`, the project itself is the environment.
_VENV_PARTS = {"pyvenv.cfg", "bin", "include", "lib", "lib64", "share"}
_CODE = (".py", ".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".gin")
_TRAVELLING = (stat.S_IFREG, stat.S_IFLNK)


def unreadable(error: OSError) -> RankdeckError:
    return RankdeckError(f"Cannot read {error.filename}: {error.strerror}.", f"Make it readable, or {LEAVE_IT_OUT}.")


class Tree:
    """Files to send. `found` holds files, links and empty folders. `kept` and `ignored` are as in a Listing."""

    def __init__(self, root: str, exclude: Sequence[str] = ()) -> None:
        self.root, self.exclude = root, tuple(exclude)
        self.found: dict[str, os.stat_result] = {}
        self.kept: list[str] = []
        self.ignored: list[str] = []
        self.errors: list[OSError] = []
        """What could not be listed. That matters only where a node needs a copy."""


class Project(Tree):
    """The project's files, without any job's `shared` paths or the `inputs` that all jobs have."""

    def __init__(self, config: Config, exclude: Sequence[str]) -> None:
        super().__init__(str(config.root), exclude)
        jobs = config.jobs.values()
        self.shared = sorted({path for job in jobs for path in job.shared})
        inputs = sorted({path for job in jobs for path in job.inputs})
        self.kept += [*self.shared, *inputs]
        self._sent_apart = {*self.shared, *(path for path in inputs if all(path in job.inputs for job in jobs))}
        self._provided = {*self.shared, *map(os.path.expanduser, inputs)}
        self._passed_over = 0
        self._own = Patterns(exclude)
        let_in = [line for job in config.jobs.values() for line in job.exclude if line.startswith("!")]
        self._any_job = Patterns(let_in)
        workdirs = [config.workdir(name) for name, node in config.nodes.items() if node.local]
        root = os.path.realpath(self.root)
        self._barred = {
            os.path.relpath(place, root)
            for path in (*workdirs, str(config.path or root))
            for place in (os.path.realpath(path), os.path.abspath(path))
        }
        try:
            self._walk("", ())
        except OSError as error:
            raise unreadable(error) from None

    @functools.cached_property
    def paths(self) -> frozenset[str]:
        """Every file and link that the nodes get."""
        return frozenset(path for path, status in self.found.items() if not stat.S_ISDIR(status.st_mode))

    @functools.cached_property
    def outward_links(self) -> dict[str, str]:
        """The links that work here but lead to something that is not sent, each with its target from the root."""
        links, ignored = {}, set(self.ignored)
        for path, status in self.found.items():
            if stat.S_ISLNK(status.st_mode) and os.path.exists(link := f"{self.root}/{path}"):
                target = os.path.normpath(os.path.join(files.parent(path), os.readlink(link)))
                unsent = target.partition("/")[0] in ("", "..") or files.within(target, ignored)
                if unsent and not files.within(target, self._provided) and not files.within(path, self._provided):
                    links[path] = target
        return links

    def code_in_shared(self, named: Collection[str]) -> list[str]:
        """The Python and settings files under the `shared` paths that are the user's, and not a run's output.

        Those are the ones that a command has `named`, and those that are neither ignored nor beside a checkpoint.
        """
        gitignore = Path(self.root, ".gitignore")
        gitignores = (Patterns(read_lines(gitignore.read_bytes())),) if gitignore.is_file() else ()
        found = {path for path in map(os.path.normpath, named) if files.within(path, self.shared)}
        for root in self.shared:
            for folder, inner, names in os.walk(f"{self.root}/{root}"):
                base = os.path.relpath(folder, self.root)
                is_output = any(map(is_checkpoint, names))
                inner[:] = [name for name in inner if series(name) == name and not name.startswith(".")]
                if self._judge(base, True, gitignores) != _SENT:
                    inner[:] = names = []
                paths = (f"{base}/{name}" for name in names if name.endswith(".py") or not is_output)
                found.update(path for path in paths if self._judge(path, False, gitignores) == _SENT)
        return sorted(path for path in found if path.endswith(_CODE) and os.path.isfile(f"{self.root}/{path}"))

    def _walk(self, base: str, gitignores: tuple[Patterns, ...]) -> None:
        with os.scandir(f"{self.root}/{base}") as scan:
            items = {item.name: item for item in scan}
        if base and (files.OUTPUT_MARKER in items or files.is_environment(items) or self._is_workdir(items)):
            self.ignored.append(base[:-1])
            self._passed_over += 1
            return
        if ".gitignore" in items and items[".gitignore"].is_file():
            gitignores = (Patterns(read_lines(Path(items[".gitignore"]).read_bytes()), base), *gitignores)
        names = sorted(items.keys() - files.NEVER - (_VENV_PARTS if "pyvenv.cfg" in items else set()))
        before = len(self.found), self._passed_over
        for name in names:
            path = base + name
            if path in self._sent_apart:
                continue
            try:
                is_folder = items[name].is_dir(follow_symlinks=False)
                if (verdict := self._judge(path, is_folder, gitignores)) != _SENT or path in self._barred:
                    (self.kept if verdict == _KEPT else self.ignored).append(path)
                elif is_folder:
                    self._walk(f"{path}/", gitignores)
                elif stat.S_IFMT((status := items[name].stat(follow_symlinks=False)).st_mode) in _TRAVELLING:
                    self.found[path] = status
            except FileNotFoundError:
                continue
            except OSError as error:
                self.errors.append(error)
        # A script may count on an empty folder, but not on one that only holds outputs, such as `pulled`.
        if base and (len(self.found), self._passed_over) == before:
            self.found[base[:-1]] = os.lstat(f"{self.root}/{base}")

    @staticmethod
    def _is_workdir(items: dict[str, os.DirEntry[str]]) -> bool:
        return files.STORE in items and os.path.exists(f"{items[files.STORE].path}/transfer.lock")

    def _judge(self, path: str, is_folder: bool, gitignores: tuple[Patterns, ...]) -> str:
        """Whether `path` is sent, kept or ignored. The job's `exclude` decides first, then the nearest .gitignore."""
        if (excluded := self._own.ignores(path, is_folder)) is False:
            return _SENT
        opinions = (patterns.ignores(path, is_folder) for patterns in (self._any_job, *gitignores))
        another_job_wants_it = next(opinions) is False
        ignored = next((opinion for opinion in opinions if opinion is not None), False)
        if ignored:
            return _KEPT if another_job_wants_it else _IGNORED
        return _KEPT if excluded else _SENT
