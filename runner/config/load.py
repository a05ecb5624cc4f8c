"""Finds cluster.toml and turns it into a Config, or into an error that names the key and the fix."""

import contextlib
import dataclasses
import itertools
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from ..agent.model.spec import Launcher
from ..agent.sync.files import within
from ..errors import UsageError
from ..findings import Finding
from . import identity, values
from .command import read_command
from .model import TRAINER_MODULE, Compression, Config, Job, Node, Tunnel, suggestion
from .text_files import read_text
from .values import Invalid

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "cluster.toml"
MAX_NODES = 1024
TRAINER_STOP_GRACE = 120
NAME = re.compile(r"\w[\w.-]{0,62}")
_HEADING = re.compile(r"""\s*\[+\s*["']?\w""")
_JOB_HEADING = re.compile(r"""\s*\[\s*jobs\s*\.\s*([\w-]+|"[^"]+"|'[^']+')""")
_MOST_JOBS_TRIED = 100

Readers = Mapping[str, Callable[[object], object]]


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Invalid("must be a table", "Write it as a heading in single brackets, such as [nodes.desktop].")
    return value


TOP_KEYS: Readers = {
    "name": values.project_name,
    "defaults": _table,
    "nodes": _table,
    "jobs": _table,
    "keys": values.keymap,
    "tunnel": values.one_of(get_args(Tunnel)),
}
NODE_KEYS: Readers = {
    "local": values.flag,
    "host": values.host,
    "workdir": values.path,
    "python": values.path,
    "nproc": values.whole(1, 128),
    "gpus": values.gpus,
    "env": values.environment,
    "identity_file": values.path,
    "address": values.address,
    "interface": values.text,
    "sync": values.flag,
    "on_boot": values.flag,
    "container": values.image,
}
JOB_KEYS: Readers = {
    "command": values.command,
    "nodes": values.texts,
    "env": values.environment,
    "pass_env": values.variables,
    "port": values.whole(1024, 65535),
    "launcher": values.one_of(get_args(Launcher)),
    "container": values.image,
    "exclude": values.texts,
    "stop_grace": values.seconds(0),
    "restarts": values.whole(0, 10_000),
    "min_nodes": values.whole(1, MAX_NODES),
    "node_timeout": values.seconds(1),
    "stall_timeout": values.seconds(1),
    "on_finish": values.text,
    "on_event": values.text,
    "shared": values.shared,
    "resume": values.resume,
    "inputs": values.inputs,
    "gpu_memory": values.memory,
    "compress": values.one_of(get_args(Compression)),
    "balance": values.flag,
    "warm": values.flag,
}


def find_config(start: Path) -> Path | None:
    """The cluster.toml in `start` or the nearest of its parents."""
    return next((path for folder in (start, *start.parents) if (path := folder / FILE_NAME).is_file()), None)


def load_config(path: Path) -> Config:
    path = path.absolute()
    if path.is_dir():
        path /= FILE_NAME
    return parse_config(read_text(path), path)


def parse_config(text: str, path: Path) -> Config:
    """A mistake inside a job is kept in `Job.mistake` and not raised, so that runs can still be stopped."""
    unreadable: dict[str, Job] = {}
    try:
        document = _toml(text, path)
    except UsageError as error:
        rest, unreadable = _without_unreadable_jobs(text, path)
        try:
            document = _toml(rest, path)
        except UsageError:
            raise error from None
    try:
        config = _config(document, path)
    except Invalid as error:
        raise _located(error, path) from None
    return dataclasses.replace(config, jobs={**config.jobs, **unreadable})


def _toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.", _syntax_fix(text, str(error))) from None


def _located(error: Invalid, path: Path) -> UsageError:
    problem, fix = error.args
    return UsageError(f"{path}: {problem}.", fix)


def _without_unreadable_jobs(text: str, path: Path) -> tuple[str, dict[str, Job]]:
    """`text` without the jobs whose own lines are not valid TOML, and a stand-in for each of those."""
    owner, lines = None, []
    for line in text.split("\n"):
        if _HEADING.match(line):
            heading = _JOB_HEADING.match(line)
            owner = heading[1].strip("\"'") if heading else None
        lines.append((owner, line))
    unreadable = {}
    for name in itertools.islice(dict.fromkeys(owner for owner, _ in lines if owner), _MOST_JOBS_TRIED):
        try:
            # The other lines stay as empty ones, so that the error has the right line number.
            _toml("\n".join(line if owner == name else "" for owner, line in lines), path)
        except UsageError as error:
            unreadable[name] = Job(name, (), (), mistake=_mistake(name, error))
    return "\n".join(line for owner, line in lines if owner not in unreadable), unreadable


def _mistake(job: str, error: UsageError) -> Finding:
    return Finding("config-invalid", "error", None, f"the job {job} has a mistake", error.message, error.fix)


def _syntax_fix(text: str, complaint: str) -> str:
    place = re.search(r"at line (\d+), column \d+\)$", complaint)
    lines = text.split("\n")
    line = lines[int(place[1]) - 1] if place else lines[-1]
    if "\\" in line and '"' in line:
        return (
            "In double quotes a backslash starts an escape. Use forward slashes (in WSL2, C:\\work is "
            "/mnt/c/work), or single quotes, which keep backslashes."
        )
    if line.startswith("```"):
        return "That line is a fence from a web page or a chat. Remove it, and the one at the end."
    if re.search("[“”‘’]", line):
        return 'Replace the curly quotes on that line with straight ones (").'
    if re.search("[\u00a0\u200b\ufeff]", line):
        return "That line holds a non-breaking or invisible space. Type the line again."
    if "twice" in complaint or "overwrite" in complaint:
        return "That key or table is there already. Remove one of the two."
    return 'Each line is a [table] or key = value. Text needs quotes: host = "user@laptop".'


def _read(table: Mapping[str, object], readers: Readers, prefix: str) -> dict[str, Any]:
    settings = {}
    for key, value in table.items():
        if key not in readers:
            raise Invalid(f"unknown key `{prefix}{key}`", _home_of(key) or suggestion(key, readers))
        try:
            settings[key] = readers[key](value)
        except Invalid as error:
            raise Invalid(f"`{prefix}{key}` {error.args[0]}", error.args[1]) from None
    return settings


def _home_of(key: str) -> str | None:
    if key in NODE_KEYS:
        return "It is a node's key: move it under [nodes.NAME] or [defaults]."
    if key in JOB_KEYS:
        return "It is a job's key: move it under [jobs.NAME]."
    return "Move it to the top of the file, above the first table." if key in TOP_KEYS else None


def _entry(section: str, name: str, table: object, readers: Readers) -> dict[str, Any]:
    """The settings of one node or job."""
    if not NAME.fullmatch(name):
        raise Invalid(f"`{section}.{name}` has an unusable name", "Use up to 63 letters, digits, . _ and -.")
    if not isinstance(table, dict):
        raise Invalid(f"`{section}.{name}` must be a table", f"Put its keys under [{section}.NAME].")
    for key, value in table.items():
        if key not in readers and isinstance(value, dict) and (key.isdigit() or value.keys() & readers.keys()):
            raise Invalid(f"unknown key `{section}.{name}.{key}`", f'Quote a name with dots: [{section}."a.b"].')
    return _read(table, readers, f"{section}.{name}.")


def _config(document: Mapping[str, object], path: Path) -> Config:
    top = _read(document, TOP_KEYS, "")
    defaults = _read(top.get("defaults", {}), NODE_KEYS, "defaults.")
    entries = {name: _entry("nodes", name, table, NODE_KEYS) for name, table in top.get("nodes", {}).items()}
    nodes = {
        name: Node(name, **{**defaults, **own, "env": {**defaults.get("env", {}), **own.get("env", {})}})
        for name, own in entries.items()
    }
    if not nodes:
        raise Invalid("`nodes` names no node", "Add one:\n  [nodes.desktop]\n  local = true")
    if len(nodes) > MAX_NODES:
        raise Invalid(f"`nodes` has more than {MAX_NODES} entries", "Split the cluster into several projects.")
    root = path.parent.resolve()
    jobs = {}
    for name, table in top.get("jobs", {}).items():
        try:
            jobs[name] = _job(name, _entry("jobs", name, table, JOB_KEYS), nodes, root)
        except Invalid as error:
            jobs[name] = _faulty_job(name, table, _located(error, path))
    name = top.get("name") or identity.default_name(root)
    renamed = "name" not in top and name != (root.name or "rankdeck")
    return Config(name, root, path, nodes, jobs, keys=top.get("keys", {}), tunnel=top.get("tunnel"), renamed=renamed)


def _faulty_job(name: str, table: object, error: UsageError) -> Job:
    """A job that cannot start. It keeps what other jobs must know of it: its paths and its secrets."""
    settings: dict[str, Any] = {}
    for key in ("shared", "inputs", "exclude", "env", "pass_env"):
        if isinstance(table, dict) and key in table:
            with contextlib.suppress(Invalid):
                settings[key] = JOB_KEYS[key](table[key])
    return Job(name, (), (), **settings, mistake=_mistake(name, error))


def _job(name: str, settings: dict[str, Any], nodes: Mapping[str, Node], root: Path) -> Job:
    if "command" not in settings:
        raise Invalid(f"`jobs.{name}` has no `command`", 'Add one, such as command = "train.py".')
    try:
        command = read_command(settings["command"], settings.get("launcher"), root)
    except Invalid as error:
        raise Invalid(f"`jobs.{name}.command` {error.args[0]}", error.args[1]) from None
    settings.update(command=command.words, launcher=command.launcher, env=settings.get("env", {}) | command.env)
    if command.words[:2] == ("-m", TRAINER_MODULE):
        settings.setdefault("stop_grace", TRAINER_STOP_GRACE)
    job = Job(name, **{"nodes": tuple(nodes), **settings})
    for node in job.nodes:
        if node not in nodes:
            raise Invalid(f"`jobs.{name}.nodes` names `{node}`, which is not a node", suggestion(node, nodes))
    if not job.nodes or len(set(job.nodes)) < len(job.nodes):
        raise Invalid(f"`jobs.{name}.nodes` is empty or repeats a node", "Name each node once.")
    if (job.min_nodes or 0) > len(job.nodes):
        raise Invalid(f"`jobs.{name}.min_nodes` exceeds the job's nodes", f"Write at most {len(job.nodes)}.")
    if job.resume and not job.shared:
        raise Invalid(f"`jobs.{name}.resume` needs `shared`", 'Name where the script saves, such as shared = ["out/"].')
    for written, read in itertools.product(job.shared, job.inputs):
        if within(written, [read]) or within(read, [written]):
            raise Invalid(
                f"`jobs.{name}` has `{written}` in `shared` and `{read}` in `inputs`, which overlap",
                "Keep them apart: `shared` is what the job writes, and `inputs` what it only reads.",
            )
    return job
