"""For a job without `shared`: notices checkpoints that only some nodes have, from which the others cannot resume."""

import contextlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from ..base import codec
from ..model.file_names import is_checkpoint, series
from ..model.record import Notice

NOTICE = "checkpoint-not-shared"
_FOREIGN = {"pyvenv.cfg", "conda-meta", ".rankdeck-output"}
"""Marks of an environment, and of the built-in trainer's output, which it passes on by itself."""
_MAX_ENTRIES = 50_000
_MAX_KINDS = 20

Kinds = dict[str, str]
"""For each kind of checkpoint file, which is its path without numbers, one such file."""


def written(workdir: Path, since: float, known: Kinds) -> Kinds:
    """The checkpoints in `workdir` that were written after `since`, on this node's clock, or are of a `known` kind."""
    found: Kinds = {}
    entries = 0
    for parent, folders, files in os.walk(workdir):
        if (entries := entries + len(folders) + len(files)) > _MAX_ENTRIES:
            return known | found
        if _FOREIGN.intersection([*folders, *files]):
            folders[:] = files = []
        folders[:] = [name for name in folders if not name.startswith(".") and name != "pulled"]
        for path in (Path(parent, name) for name in files if _is_checkpoint(name)):
            kind = series(name := str(path.relative_to(workdir)))
            with contextlib.suppress(OSError):
                if kind not in found and len(found) < _MAX_KINDS and (kind in known or path.stat().st_mtime >= since):
                    found[kind] = known[kind] if kind in known and (workdir / known[kind]).exists() else name
    return found


def _is_checkpoint(name: str) -> bool:
    """Most .bin files are tokenised data."""
    return is_checkpoint(name) and ("model" in name or not name.endswith(".bin"))


def recall(memory: Path, workdir: Path) -> Kinds:
    """What earlier runs of the job wrote here, as far as it is still there."""
    try:
        kinds: Kinds = codec.loads(Kinds, memory.read_bytes())
    except (OSError, codec.Malformed):
        return {}
    return {kind: path for kind, path in kinds.items() if os.path.exists(workdir / path)}


def warning(job: str, by_node: Mapping[str, Kinds], members: Collection[str]) -> Notice | None:
    """The warning for an attempt on `members`, if any of them lacks a kind of checkpoint that another node wrote."""
    paths: Kinds = {}
    holders, lacking = set(), set()
    for node, kinds in sorted(by_node.items()):
        for kind, path in kinds.items():
            if without := {member for member in members if kind not in by_node.get(member, {})}:
                paths.setdefault(kind, path)
                holders.add(node)
                lacking |= without
    if not paths:
        return None
    listed = json.dumps(sorted({_root(path) for path in paths.values()}), ensure_ascii=False)
    return Notice(
        NOTICE,
        None,
        f"checkpoints that {', '.join(sorted(holders))} wrote are missing on {', '.join(sorted(lacking))}, "
        "so ranks may resume from different steps, or from none",
        detail=", ".join(sorted(map(series, paths.values()))),
        fix=f"Add under [jobs.{job}] in cluster.toml:\n  shared = {listed}",
    )


def _root(path: str) -> str:
    top, slash, _ = path.partition("/")
    return top + slash
