"""Recognises a file that a script needs and this machine has, but that no sync sends."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..agent.sync import files
from ..config import Config, Job
from ..config.ignore import Patterns, read_lines
from ..findings import Finding, Severity

_NOT_FOUND = re.compile(r"No such file or directory|FileNotFoundError|does not exist|not found", re.IGNORECASE)
_WORD = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s'":,()]+)""")


def line_to_add(paths: Iterable[str]) -> str:
    return f"inputs = {json.dumps(list(dict.fromkeys(paths)), ensure_ascii=False)}"


def with_cause(config: Config, job: str, workdirs: Mapping[str, str], findings: Sequence[Finding]) -> list[Finding]:
    """The `findings` of a failed run, led by the unsent file if one of them shows that the script missed one.

    `workdirs` has the run's folder on each node.
    """
    for finding in findings:
        for line in finding.evidence.splitlines():
            if cause := from_log_line(config, job, finding.node, workdirs.get(finding.node or "", ""), line):
                # That one's advice to sync would not help.
                moot = {other.fix for other in findings if other.id == "path-missing-on-worker"}
                others = (other for other in findings if other.id != "path-missing-on-worker")
                return [cause, *(replace(other, fix=cause.fix) if other.fix in moot else other for other in others)]
    return list(findings)


def from_log_line(config: Config, job: str, node: str | None, workdir: str, line: str) -> Finding | None:
    """The cause of a "file not found" that `node` printed, where `workdir` is the run's folder there."""
    if job not in config.jobs or not _NOT_FOUND.search(line):
        return None
    for match in _WORD.finditer(line[:2000]):
        word = match[1] or match[2] or match[3].rstrip(".")
        if match[3] and not re.search(r"\w[./]\w", word):
            continue
        path = os.path.normpath(word.removeprefix(f"{workdir}/"))
        # The node has expanded `~` to its own home folder.
        for candidate in (path, re.sub(r"^/(home/[^/]+|root)/", "~/", path)):
            if finding := not_sent(config, config.jobs[job], candidate, node, "error", line.strip()):
                return finding
    return None


def not_sent(
    config: Config, job: Job, path: str, node: str | None, severity: Severity, evidence: str
) -> Finding | None:
    """A finding if this machine has `path`, and the job neither syncs it nor lists it in `inputs` or `shared`."""
    here = config.root / os.path.expanduser(path)
    if not os.path.exists(here) or files.within(path, (*job.inputs, *job.shared)) or path in (".", "..", "/", "~"):
        return None
    if not files.is_plain(path) or path.startswith("~/"):
        why, entry = "it lies outside the project", path
    elif left_out := _left_out(config.root, job, path):
        why, entry = left_out
        # A file that a pattern such as *.bin matches seldom comes alone.
        if files.parent(entry) and not (config.root / entry).is_dir():
            folder = files.parent(entry)
            entry = entry if any(files.within(written, [folder]) for written in job.shared) else folder
    else:
        return None
    entry += "/" if (config.root / os.path.expanduser(entry)).is_dir() else ""
    summary = f"{path} is on this machine, but is not sent to the nodes: {why}"
    fix = f"Add under [jobs.{job.name}]: {line_to_add([*job.inputs, entry])}"
    return Finding("input-not-sent", severity, node, summary, evidence, fix)


def _left_out(root: Path, job: Job, path: str) -> tuple[str, str] | None:
    """Why sync leaves `path` out, and the topmost part of it that is left out."""
    for part in reversed([path, *files.ancestors(path)]):
        for why, patterns in _rules(root, job, part):
            if verdict := patterns.ignores(part, (root / part).is_dir()):
                return why, part
            if verdict is False:
                break
    return None


def _rules(root: Path, job: Job, path: str) -> Iterator[tuple[str, Patterns]]:
    """The lists that apply to `path`, the one with the last word first."""
    yield "the job's `exclude` matches it", Patterns(job.exclude)
    for base in (*(f"{folder}/" for folder in files.ancestors(path)), ""):
        if os.path.isfile(gitignore := root / base / ".gitignore") and os.access(gitignore, os.R_OK):
            yield "git ignores it", Patterns(read_lines(gitignore.read_bytes()), base)
