"""Keeps `pull` from replacing a whole copy with a file that a node has only half written."""

import hashlib

from ..agent.model.file_names import CHECKPOINT_SUFFIXES
from ..agent.sync import files
from ..agent.sync.outputs import Flaw
from ..agent.sync.plan import SyncPlan, Write
from ..agent.sync.store import Store

_LOG_SUFFIXES = (".log", ".out", ".err", ".jsonl")
_WORTH_KEEPING = 1 << 20
_REASONS: dict[Flaw, str] = {
    "changing": "the node is still writing it; pull again",
    "cut-short": "it is cut short on the node, so the copy here stays",
}


def at_risk(plan: SyncPlan) -> list[str]:
    """The files that must be whole: checkpoints, and any that would replace a copy here."""
    return [
        entry.path
        for entry, replaces in plan.writes
        if files.is_file(entry.content) and (replaces or entry.path.endswith(CHECKPOINT_SUFFIXES))
    ]


def hold_back(store: Store, plan: SyncPlan, flaws: dict[str, Flaw], overwrite: bool) -> dict[str, str]:
    """Take the unfinished files out of `plan`, and return the reason for each.

    A copy that is replaced by something doubtful goes to the backups.
    """
    held = {}
    for write in plan.writes:
        path, flaw = write.entry.path, flaws.get(write.entry.path)
        if not files.is_file(write.entry.content) or path in plan.differences:
            continue
        old = files.status_of(f"{store.root}/{path}") if write.replaces else None
        if flaw == "changing" and path.endswith(CHECKPOINT_SUFFIXES):
            held[path] = _REASONS[flaw]
        elif not old or (flaw and _only_grew(store, plan, write, old.st_size)):
            continue
        elif flaw and not (path.endswith(_LOG_SUFFIXES) if flaw == "changing" else overwrite):
            held[path] = _REASONS[flaw]
        elif flaw or old.st_size > max(write.entry.size, _WORTH_KEEPING):
            # In most formats, a save that a crash cut off shows only by being smaller.
            plan.displaced.add(path)
    plan.writes = [write for write in plan.writes if write.entry.path not in held]
    return held


def _only_grew(store: Store, plan: SyncPlan, write: Write, old_size: int) -> bool:
    """Whether the fetched file begins with the whole of the copy here, as a log does."""
    digest, left = hashlib.sha256(), old_size
    with open(store.object(write.entry.content), "rb") as file:
        while block := file.read(min(left, files.BLOCK)):
            digest.update(block)
            left -= len(block)
    return digest.hexdigest() == plan.known[write.entry.path].content
