"""What a cluster.toml says, with its defaults applied."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..agent.model.spec import Launcher
from ..errors import UsageError
from ..findings import Finding

TRAINER_MODULE = "rankdeck.runner.train"
Tunnel = Literal["auto", "always", "never"]
Compression = Literal["fp16", "powersgd"]
_PASSWORD_NAME = re.compile(r"SECRET|PASS(WORD|WD|PHRASE)|(^|_|PG|SSH|DB)PASS($|_)|_PWD?$")
_TOKEN_NAME = re.compile(r"TOKEN(?!I[SZ])|KEY|(^|_)AUTH$")
_SWITCH_OR_COUNT = re.compile(r"true|false|[0-9]{1,5}", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"://[^/\s:]*:[^/\s]*@|https?://[^/\s]+@")


def is_secret(name: str, value: str = "") -> bool:
    """Whether a variable must be kept out of records, logs and output.

    SMTP_PASS and a proxy's address with a login must. TOKENIZER_PATH and MAX_TOKENS=512 need not.
    """
    name = name.upper()
    has_login = "@" in value if name.endswith("_PROXY") else _LOGIN_IN_URL.search(value)
    is_token = _TOKEN_NAME.search(name) and not _SWITCH_OR_COUNT.fullmatch(value)
    return bool(has_login or is_token or _PASSWORD_NAME.search(name))


def suggestion(word: str, choices: Iterable[str]) -> str:
    """How to correct a misspelt `word`: the nearest choice, else all of them."""
    choices = list(choices)
    near = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean `{near[0]}`?" if near else f"Choose from: {', '.join(choices)}."


@dataclass(frozen=True)
class Node:
    name: str
    local: bool = False
    host: str | None = None
    workdir: str | None = None
    python: str | None = None
    nproc: int | None = None
    gpus: tuple[int | str, ...] | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    identity_file: str | None = None
    address: str | None = None
    interface: str | None = None
    sync: bool = True
    on_boot: bool = False
    container: str | None = None

    @property
    def target(self) -> str:
        """What `ssh` would be given."""
        return self.host or self.name


@dataclass(frozen=True)
class Job:
    """`shared` and `inputs` are normalised, with no final slash. No `shared` path lies inside another.

    `gpu_memory` is in bytes. A job with a `mistake` has no command and no nodes, and `Config.job` refuses it.
    """

    name: str
    command: tuple[str, ...]
    nodes: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    pass_env: tuple[str, ...] = ()
    port: int | None = None
    launcher: Launcher = "torchrun"
    container: str | None = None
    exclude: tuple[str, ...] = ()
    stop_grace: float = 10
    restarts: int = 0
    min_nodes: int | None = None
    node_timeout: float = 60
    stall_timeout: float | None = None
    on_finish: str | None = None
    on_event: str | None = None
    shared: tuple[str, ...] = ()
    resume: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    gpu_memory: int | None = None
    compress: Compression | None = None
    balance: bool = False
    warm: bool = True
    mistake: Finding | None = None


@dataclass(frozen=True)
class Config:
    """`root` is the project folder. `path` is None for a cluster that no file describes.

    `renamed` says that the file has no `name`, and that the folder had this one before it was renamed.
    `joins` is the user's word that whatever has this name on the nodes is this project.
    """

    name: str
    root: Path
    path: Path | None
    nodes: Mapping[str, Node]
    jobs: Mapping[str, Job] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)
    tunnel: Tunnel | None = None
    renamed: bool = False
    joins: bool = False

    def workdir(self, node: str) -> str:
        """The project's folder on `node`. The node expands `~`."""
        settings = self.nodes[node]
        if not settings.local:
            return settings.workdir or f"~/rankdeck/{self.name}"
        return str(self.root / os.path.expanduser(settings.workdir or ""))

    def job(self, name: str | None = None) -> Job:
        """The job called `name`, or the only one."""
        if not self.jobs:
            raise UsageError(
                f"{self.path or 'This cluster'} has no job.",
                'Add one to cluster.toml:\n  [jobs.train]\n  command = "train.py"',
            )
        if name is None and len(self.jobs) > 1:
            raise UsageError("There are several jobs.", f"Name one of: {', '.join(self.jobs)}.")
        if name is not None and name not in self.jobs:
            raise UsageError(f"{self.path} has no job `{name}`.", suggestion(name, self.jobs))
        job = self.jobs[name or next(iter(self.jobs))]
        if job.mistake:
            raise UsageError(job.mistake.evidence, job.mistake.fix)
        return job

    def every_job(self) -> list[Job]:
        """All jobs, for work that is done for each of them. Raises if one has a mistake."""
        return [self.job(name) for name in self.jobs]

    @property
    def mistakes(self) -> list[Finding]:
        return [job.mistake for job in self.jobs.values() if job.mistake]

    def select(self, names: Iterable[str] | None) -> tuple[str, ...]:
        """`names`, checked and without repeats; all nodes where it is None."""
        chosen = tuple(dict.fromkeys(self.nodes if names is None else names))
        for name in chosen:
            if name not in self.nodes:
                raise UsageError(f"There is no node `{name}`.", suggestion(name, self.nodes))
        if not chosen:
            raise UsageError("No node is selected.", f"Choose from: {', '.join(self.nodes)}.")
        return chosen
