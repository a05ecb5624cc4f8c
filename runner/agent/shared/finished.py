"""Tells which changed files belong to a finished save. Pure.

Scripts do not say when a save is over, so it is judged by groups: a new numbered folder, such as `checkpoint-500`,
or else the changed files of one folder. A group is finished when no file of it is open or cut short, and it has what
the save before it had.
"""

import collections
import functools
import operator
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping

from .formats import is_checkpoint, is_draft, is_log, lacks_last_file, series
from .model import Change, File, Save

QUIET = 1.0
"""Seconds without a change after which a group of an unknown shape counts as finished."""
PATIENCE = 30.0
"""Seconds for which a group may lack a file that the save before it had."""
_TOGETHER = 30_000_000
"""Microseconds within which two files count as written by one save."""
_OUT_OF_TURN = 500_000
"""Microseconds by which two ranks' files may change places from one save to the next."""

Changes = Mapping[str, Change]


def finished(base: Save, changes: Changes, members: Collection[str], training: bool) -> dict[str, Change]:
    """The part of `changes` that may follow `base`. Unless `training`, the ranks have ended, perhaps mid-save."""
    folders, loose = _groups(base, changes)
    taken: dict[str, Change] = {}
    waiting = False
    for folder, group in folders.items():
        overtaken = any(series(other) == series(folder) and _numbers(other) > _numbers(folder) for other in folders)
        if training:
            group = {path: change for path, change in group.items() if not _stays_open(path, change)}
        if _folder_is_finished(base, folder, group, members, overtaken, training):
            taken |= group
        elif not overtaken and not (training and _is_stale(group)):
            waiting = True
    # A file such as `latest` may point at the folder that is still being written.
    for group in () if waiting else loose.values():
        busy = training and any(_is_being_written(path, change) for path, change in group.items())
        group = {path: change for path, change in group.items() if not _is_left_out(path, change, training)}
        if not busy and _files_are_finished(base, group, members, training):
            taken |= group
        else:
            waiting = True
    # Some scripts delete the old checkpoint before they write the new one.
    if not waiting and any(is_checkpoint(path) or _numbers(path) for path in taken):
        taken |= {path: change for path, change in changes.items() if not change.file}
    if taken or not training:
        held_back = tuple(f"{folder}/" for folder, group in folders.items() if not group.keys() & taken.keys())
        taken |= {
            p: change for p, change in changes.items() if change.file and is_log(p) and not p.startswith(held_back)
        }
    return taken


def _groups(base: Save, changes: Changes) -> tuple[dict[str, dict[str, Change]], dict[str, dict[str, Change]]]:
    """The written files by their outermost new numbered folder, and the others by the folder that they lie in."""
    known = {folder for path in base.files if not is_log(path) for folder in _ancestors(path)}
    folders: dict[str, dict[str, Change]] = collections.defaultdict(dict)
    loose: dict[str, dict[str, Change]] = collections.defaultdict(dict)
    for path, change in changes.items():
        if change.file and not is_log(path):
            new = [name for name in _ancestors(path) if name not in known and _numbers(posixpath.basename(name))]
            (folders[new[0]] if new else loose[posixpath.dirname(path)])[path] = change
    return folders, loose


def _ancestors(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]


def _stays_open(path: str, change: Change) -> bool:
    return change.open and not is_checkpoint(path) and change.waited > PATIENCE


def _is_being_written(path: str, change: Change) -> bool:
    return (change.open and is_checkpoint(path)) or (is_draft(path) and change.age < PATIENCE)


def _is_left_out(path: str, change: Change, training: bool) -> bool:
    """Whether the file is no part of any save, and so must not hold up the ones beside it."""
    return is_draft(path) or change.open or (training and change.whole is False and change.age > PATIENCE)


def _is_stale(group: Changes) -> bool:
    ages = [change.age for path, change in group.items() if is_checkpoint(path)]
    return all(age > PATIENCE for age in ages or (change.age for change in group.values()))


def _is_restless(group: Changes) -> bool:
    """Whether the script has saved again since the group began, and so may never fall quiet."""
    counts = collections.Counter(series(path) for path, change in group.items() if change.waited > QUIET)
    return any(change.rewrites > 1 for change in group.values()) or any(count > 2 for count in counts.values())


def _is_quiet(group: Changes) -> bool:
    ages = [change.age for change in group.values() if change.rewrites < 2]
    return all(age >= QUIET for age in ages) or (_is_restless(group) and max(ages) > 3 * QUIET)


def _is_broken(group: Changes, beside: Iterable[str] = ()) -> bool:
    """`beside` are files of the same save that were taken earlier."""
    needed = {posixpath.join(posixpath.dirname(path), name) for path, change in group.items() for name in change.needs}
    damaged = any(change.open or change.whole is False or is_draft(path) for path, change in group.items())
    return damaged or not needed <= group.keys() or lacks_last_file({*group, *beside})


def _has_shrunk(base: Save, group: Changes) -> bool:
    """Whether a file that cannot be checked is smaller than its forerunner, as one that was cut short would be."""
    unchecked = [(path, change.file) for path, change in group.items() if change.whole is None and change.file]
    return any((before := _forerunner(base, path)) and file.size < base.files[before].size for path, file in unchecked)


def _forerunner(base: Save, path: str) -> str | None:
    if path in base.files:
        return path
    alike = [other for other in base.files if series(other) == series(path)]
    return max(alike, key=lambda other: (base.files[other].save, base.files[other].mtime), default=None)


def _folder_is_finished(
    base: Save, folder: str, group: Changes, members: Collection[str], overtaken: bool, training: bool
) -> bool:
    if _is_broken(group):
        return False
    if overtaken:
        return True
    if not training and _has_shrunk(base, group):
        return False
    if not (usual := _usual_contents(base, folder)):
        # Hugging Face's Trainer writes the model first, and may take long over the optimizer.
        weights_only = re.search(r"checkpoint-\d+$", folder) and f"{folder}/config.json" in group
        if not weights_only or f"{folder}/trainer_state.json" in group:
            return not training or _is_quiet(group)
    else:
        lacking = usual - _contents(folder, group)
        # With other members, there are other numbers of parts.
        if not lacking or (set(members) != set(base.members) and not lacking.keys() - _contents(folder, group).keys()):
            return not training or not lacking or _is_quiet(group)
    return training and (_is_stale(group) or any(c.rewrites > 1 for path, c in group.items() if is_checkpoint(path)))


def _contents(folder: str, paths: Iterable[str]) -> collections.Counter[str]:
    return collections.Counter(series(path[len(folder) :]) for path in paths)


def _usual_contents(base: Save, folder: str) -> collections.Counter[str]:
    """The kinds of file that every earlier folder of this series has, and how many of each."""
    earlier: dict[str, dict[str, File]] = collections.defaultdict(dict)
    for path, file in base.files.items():
        for other in _ancestors(path):
            if series(other) == series(folder) and other.count("/") == folder.count("/") and not is_log(path):
                earlier[other][path] = file
    contents = []
    for other, files in earlier.items():
        first = min(file.save for file in files.values())
        # Results that were added to a checkpoint later are no part of the save.
        contents.append(_contents(other, (p for p, file in files.items() if file.save == first or is_checkpoint(p))))
    return functools.reduce(operator.and_, contents) if contents else collections.Counter()


def _files_are_finished(base: Save, group: Changes, members: Collection[str], training: bool) -> bool:
    # A slow rank's file may come after the rest of its checkpoint has been taken.
    beside = base.files if base.files.keys().isdisjoint(group) else ()
    if _is_broken(group, beside) or not (_is_quiet(group) if training else not _has_shrunk(base, group)):
        return False
    if training and _is_stale(group):
        return True
    return all(_has_followers(base, path, group, members, training) for path in group if is_checkpoint(path))


def _has_followers(base: Save, path: str, group: Changes, members: Collection[str], training: bool) -> bool:
    """Whether the files that followed `path` in the last save have followed it again."""
    now = group[path].file
    if not now or not (before := _forerunner(base, path)):
        return True
    then, folder = base.files[before], posixpath.dirname(before)
    gave_up = training and (group[path].rewrites > 1 or sum(series(other) == series(path) for other in group) > 2)
    slack = 0 if gave_up else _OUT_OF_TURN
    for other, file in base.files.items():
        if other == before or posixpath.dirname(other) != folder or is_log(other) or "best" in other[len(folder) :]:
            continue
        alike = [change.file for name, change in group.items() if change.file and series(name) == series(other)]
        if file.writer != then.writer:
            is_due = file.save == then.save and file.writer in members and set(members) == set(base.members)
            followers = [new for new in alike if new.writer == file.writer]
        else:
            is_due = 0 <= file.mtime - then.mtime < _TOGETHER and (path == before or series(other) != series(path))
            followers = alike if path != before else [new for c in [group.get(other)] if c and (new := c.file)]
            if is_due and followers and all(n.writer == now.writer and n.mtime < now.mtime - slack for n in followers):
                return False
        if is_due and not followers and not gave_up:
            return False
    return True
