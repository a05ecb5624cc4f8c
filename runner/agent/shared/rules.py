"""Decides from all members' looks what is kept between attempts, and what the next save holds. Pure."""

import dataclasses
import posixpath
import re
from collections.abc import Collection, Mapping

from ..model.file_names import is_checkpoint, may_hold_state, series
from ..sync.files import ancestors
from .finished import Changes, Looks, has_usual_shape, holds_state, is_all_new, shape_of, unfinished
from .model import Change, File, Look, Save, Version

_ANCESTORS = 200
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|step|iter|iteration|epoch|save|snapshot|model)(s?[_=.-])?\d+$")
_SIDE_FILE = re.compile(r"optim|sched|scaler|rng|random")
_WORST_FIRST = ("lost", "killed", "raised", "stepped", "finished", None)


def disks(looks: Looks) -> dict[str, Look]:
    """One look for each disk. Members that share one see the same files, but only their own ranks."""
    merged: dict[str, Look] = {}
    for look in looks.values():
        first = merged.setdefault(look.disk, look)
        if first is not look:
            changes = {
                path: dataclasses.replace(c, open=c.open or other.open, by_script=c.by_script or other.by_script)
                for path, c in first.changes.items()
                for other in [look.changes.get(path, c)]
            }
            ending = min(first.ending, look.ending, key=_WORST_FIRST.index)
            merged[look.disk] = dataclasses.replace(first, changes=changes, ending=ending)
    return merged


def news(base: Save, looks: Looks) -> tuple[dict[str, Change], dict[str, Change]]:
    """The members' changes that `base` lacks: those that make a save, and the loose ones.

    Where several wrote one path, the first member's counts. A deletion counts only if the script made it.
    """
    changes: dict[str, Change] = {}
    earlier: set[str] = set()
    for node, look in disks(looks).items():
        for path, change in look.changes.items():
            saved = base.files.get(path)
            known = change.file.looks_like(saved) if change.file else not saved
            if change.loose and saved and saved.writer in earlier:
                continue
            if not known and change.by_script and not (path in changes and changes[path].file):
                changes[path] = change
        earlier.add(node)
    loose = {path: change for path, change in changes.items() if change.loose}
    return {path: change for path, change in changes.items() if not change.loose}, loose


def between_attempts(base: Save, looks: Looks, is_launch: bool) -> dict[str, Change]:
    """The changes worth keeping when no rank runs. Those of a member that holds an older save are not."""
    current = {node: look for node, look in looks.items() if looks[look.disk].version == base.version}
    endings = {node: look.ending for node, look in disks(current).items()}
    trained = {node: look for node, look in current.items() if endings[look.disk]}
    by_ranks, taken = news(base, trained)
    if by_ranks and _is_whole_save(base, by_ranks, trained):
        taken |= by_ranks
    # Where no attempt has run since the last save, the changes are the user's.
    by_user, loose = news(base, {node: look for node, look in current.items() if node not in trained})
    taken |= loose | {p: c for p, c in by_user.items() if c.file and not (c.whole is False and p in base.files)}
    if (is_launch or not trained) and set(base.members) <= current.keys():
        gone = set(base.files)
        for look in disks(current).values():
            gone &= {path for path, change in look.changes.items() if not change.file}
        # Ranks that were cut short may all have deleted a save before writing the next, but hardly its whole folder.
        if not trained or (gone == base.files.keys() and any(file.folder for file in base.files.values())):
            taken |= dict.fromkeys(gone, Change(None))
    return taken


def _is_whole_save(base: Save, changes: Changes, looks: Looks) -> bool:
    """Whether what the ranks of the last attempt left is a save, and not the beginning of one."""
    by_disk = disks(looks)
    endings = {node: by_disk[look.disk].ending for node, look in looks.items()}
    writers = {node for node, look in by_disk.items() if any(not c.loose for c in look.changes.values())}
    expected = _may_have_written(base, changes, looks)
    # A part may lie on a missing node, or have been in the page cache when the power failed.
    if unfinished(changes) or any(endings.get(node, "lost") == "lost" for node in writers | expected):
        return False
    ended = {endings[node] for node in writers}
    others_finished = all(endings[node] == "finished" for node in expected - writers)
    if ended <= {"stepped", "finished"} and ("stepped" in ended or others_finished):
        return True
    sizes = {series(path): file.size for path, file in base.files.items()}
    has_shrunk = any(c.file and c.whole is None and c.file.size < sizes.get(series(p), 0) for p, c in changes.items())
    is_first = "killed" not in ended and holds_state(changes) and is_all_new(base, changes)
    return is_first or (has_usual_shape(base, changes) and not has_shrunk)


def _may_have_written(base: Save, changes: Changes, looks: Looks) -> set[str]:
    """The members of the last attempt that may hold a part of its save. They need not be those of the save before."""
    members = [member for look in looks.values() for member in look.trained_with]
    if len(base.writers) != 1 or len({change.file.writer for change in changes.values() if change.file}) > 1:
        return set(members)
    return {*members[:1], *base.writers}.intersection(members)


def successor(base: Save, epoch: int, name: str, members: tuple[str, ...]) -> Save:
    """`base` as the version that follows it."""
    version = Version(max(epoch, base.version.epoch), base.version.number + 1, name)
    ancestors = (*base.ancestors, base.version.id)[-_ANCESTORS:]
    return dataclasses.replace(base, version=version, ancestors=ancestors, members=members)


def with_changes(base: Save, changes: Changes, number: int, run: str, first_step: int, now: float) -> Save:
    """`base` with `changes` made. If they bring a checkpoint, or delete its own, that is the new save `number`."""
    written = {path: change.file for path, change in changes.items() if change.file}
    # A file may have taken the place of a folder, or a folder that of a file.
    leaves = {path for path, file in written.items() if not file.folder}
    folders = {folder for path in written for folder in ancestors(path)}
    files = {
        path: file
        for path, file in base.files.items()
        if path not in changes and leaves.isdisjoint(ancestors(path)) and (file.folder or path not in folders)
    } | written
    firm = {path: change for path, change in changes.items() if not change.loose}
    if not holds_state(firm):
        if base.checkpoint and base.checkpoint not in files and base.checkpoint in base.files:
            checkpoint = newest_checkpoint(files, (), "")
            return dataclasses.replace(base, files=files, number=number, step=None, time=now, checkpoint=checkpoint)
        return dataclasses.replace(base, files=files)
    state = {path: change for path, change in firm.items() if change.file and may_hold_state(path)}
    step = max(change.step for change in state.values() if change.file and change.file.has_contents)
    checkpoint = newest_checkpoint(files, state, base.checkpoint if base.run == run else "")
    if not step and base.step and checkpoint not in map(_place, state):
        # A resumed script has set itself up, and left its checkpoint as it was.
        return dataclasses.replace(base, files=files)
    return dataclasses.replace(
        base,
        files=files,
        number=number,
        run=run,
        step=first_step + step or None,
        time=now,
        writers=tuple(dict.fromkeys(written[path].writer for path in state if written[path].has_contents)),
        shape=shape_of(firm),
        checkpoint=checkpoint,
    )


def newest_checkpoint(files: Mapping[str, File], written: Collection[str], before: str) -> str:
    """The file or numbered folder to resume from. It is among the `written` ones, unless the one `before` is better.

    So a `best.pt`, or the model that a script exports at its end, does not take the place of its last checkpoint.
    """

    def merit(path: str) -> tuple[object, ...]:
        place, name = _place(path), posixpath.basename(path)
        kind = is_checkpoint(path), "best" not in place, place != path
        return *kind, path in written, not _SIDE_FILE.search(name), "last" in name, files[path].mtime, path

    candidates = (
        path
        for path, file in files.items()
        if file.has_contents and may_hold_state(path) and (not written or path in written or _place(path) == before)
    )
    best = max(candidates, key=merit, default="")
    return best and _place(best)


def _place(path: str) -> str:
    """The numbered folder that `path` is a part of, or else `path` itself."""
    # Lightning's .ckpt is always a checkpoint by itself.
    folders = [] if path.endswith(".ckpt") else [*ancestors(path)][:-1]
    # DeepSpeed puts a numbered folder inside the script's. A bare number further out may be a date or a seed.
    named = (folder for folder in reversed(folders) if _CHECKPOINT_FOLDER.search(folder))
    bare = (folder for folder in folders if posixpath.basename(folder).isdecimal())
    return next(named, None) or next(bare, posixpath.dirname(path) if path.endswith((".distcp", ".metadata")) else path)


def resumption(start: Save, looks: Looks) -> tuple[bool, bool]:
    """Whether the ranks have read a state file of the save `start`, and whether an optimizer began with state."""
    read = (path for look in looks.values() for path in look.ranks.read if path in start.files)
    return any(map(may_hold_state, read)), any(look.ranks.restored for look in looks.values())
