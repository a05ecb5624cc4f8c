"""Finds the data that a job seems to read and that no sync would send, before its launch."""

import contextlib
import itertools
import os
import posixpath
import re

from ..agent.model.spec import RunSpec
from ..agent.sync.files import parent
from ..config import Config, Job
from ..findings import Finding
from ..runs.missing_input import not_sent
from .rules.command import named_paths
from .rules.job import entry_file

_QUOTED = re.compile(r"""["']([\w./-]{1,200})["']""")
# Narrow on purpose: a script also names its outputs, which no node needs.
_DATA = re.compile(r"(\./)?data(sets?)?/?|.*(train|val|test|data).*\.(bin|np[yz]|[ct]sv|jsonl|parquet|arrow|h5|txt)")
_MOST_NAMES, _MOST_FOLDERS = 20, 200


def unsent_files(config: Config, job: Job, spec: RunSpec, shipped: frozenset[str]) -> dict[str, Finding]:
    """A warning for each such path, should a node turn out to lack it. Paths with one fix count once."""
    paths = [named.path for named in named_paths(spec.command) if named.role == "input"]
    if names := _data_names(config, spec):
        # A script often joins a file's name to a folder, as in os.path.join(data_dir, "train.bin").
        folders = sorted({"", *map(parent, shipped)}, key=lambda folder: ("data" not in folder, folder))
        paths += itertools.starmap(posixpath.join, itertools.product(folders[:_MOST_FOLDERS], names))
    by_fix: dict[str, tuple[str, Finding]] = {}
    for path in paths:
        if finding := not_sent(config, job, posixpath.normpath(path), None, "warning", ""):
            by_fix.setdefault(finding.fix, (path, finding))
    # No one would expand the `~` of such a path for the node's check.
    return {path: finding for path, finding in by_fix.values() if not path.startswith("~")}


def _data_names(config: Config, spec: RunSpec) -> list[str]:
    """The texts in the job's script that look like names of data."""
    source = ""
    if (script := entry_file(spec)) and os.path.isfile(config.root / script):
        with contextlib.suppress(OSError), (config.root / script).open(errors="replace") as file:
            source = file.read(1 << 20)
    return list(dict.fromkeys(filter(_DATA.fullmatch, _QUOTED.findall(source))))[:_MOST_NAMES]
