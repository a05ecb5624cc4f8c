"""Decides from all members' looks which save is the newest, and what the next one holds. Pure."""

import dataclasses
from collections.abc import Iterable, Mapping

from .finished import finished
from .formats import is_checkpoint, is_log
from .model import Change, File, Look, Save, Version

Looks = Mapping[str, Look]
"""By member, in the order of their ranks."""


def disks(looks: Looks) -> dict[str, Look]:
    """One look for each disk. Members that share one see the same files, but only their own ranks."""
    merged = {}
    for node, look in looks.items():
        if look.disk == node:
            sharing = [other for other in looks.values() if other.disk == node]
            held_open = {path for other in sharing for path, change in other.changes.items() if change.open}
            merged[node] = dataclasses.replace(
                look,
                changes={path: dataclasses.replace(c, open=path in held_open) for path, c in look.changes.items()},
                interrupted=tuple(member for other in sharing for member in other.interrupted),
                rebooted=any(other.rebooted for other in sharing),
            )
    return merged


def news(base: Save, looks: Looks) -> dict[str, Change]:
    """All members' changes that `base` lacks. Where several wrote one path, the first member's counts."""
    changes: dict[str, Change] = {}
    for look in looks.values():
        for path, change in look.changes.items():
            known = change.file.looks_like(base.files.get(path)) if change.file else path not in base.files
            if not known and not (path in changes and changes[path].file):
                changes[path] = change
    return changes


def while_training(base: Save, looks: Looks) -> dict[str, Change]:
    """The changes that make the next save, if a save has been finished."""
    return finished(base, news(base, disks(looks)), list(looks), training=True)


def between_attempts(base: Save, looks: Looks, is_launch: bool) -> dict[str, Change]:
    """The changes worth keeping when no rank runs. Those of a member that holds an older save are not.

    Before a run's first attempt, `is_launch`, they may be the user's.
    """
    current = {node: look for node, look in disks(looks).items() if look.version == base.version}
    changes = news(base, current)
    interrupted = {member for look in current.values() for member in look.interrupted}
    if interrupted:
        present = {node for node, look in looks.items() if look.disk in current}
        # A part of the last save may lie on a missing node, or have been in the page cache when the power failed.
        missing = (interrupted - present) & set(base.writers or interrupted)
        if missing or any(look.rebooted and (look.changes or node in base.writers) for node, look in current.items()):
            taken = {path: change for path, change in changes.items() if change.file and is_log(path)}
        else:
            taken = finished(base, changes, list(looks), training=False)
    else:
        taken = {p: c for p, c in changes.items() if c.file and not (c.whole is False and p in base.files)}
        replacing = [
            look for look in current.values() if any(c.file and not is_log(p) for p, c in look.changes.items())
        ]
        taken |= {path: change for path, change in changes.items() if not change.file and _gone(path, replacing)}
    # What is gone from some nodes is put back from the others. Gone from all, it was meant to go.
    # Not so where ranks were cut short, which may all have deleted a save before writing the next.
    if not interrupted or (is_launch and len(current) > 1):
        taken |= {p: c for p, c in changes.items() if all(_gone(p, [look]) for look in current.values())}
    return taken


def _gone(path: str, looks: Iterable[Look]) -> bool:
    return any(path in look.changes and not look.changes[path].file for look in looks)


def next_save(
    base: Save, files: Mapping[str, File | None], members: tuple[str, ...], epoch: int, now: float, name: str
) -> Save:
    """`base` with `files` written, or deleted where they are None."""
    number = base.version.number + 1
    written = {path: dataclasses.replace(file, save=number) for path, file in files.items() if file}
    # A file may have taken the place of a folder, or a folder that of a file.
    gone = {*files, *(path[:at] for path in written for at, letter in enumerate(path) if letter == "/")}
    emptied = tuple(f"{path}/" for path in written)
    kept = {path: file for path, file in base.files.items() if path not in gone and not path.startswith(emptied)}
    # Beside real checkpoints, a changed note or picture is no save.
    counts = is_checkpoint if any(map(is_checkpoint, [*kept, *written])) else lambda path: not is_log(path)
    writers = tuple(dict.fromkeys(file.writer for path, file in written.items() if counts(path)))
    return Save(
        version=Version(max(epoch, base.version.epoch), number, name),
        parent=base.version,
        files=kept | written,
        members=members,
        writers=writers or base.writers,
        time=now if writers else base.time,
    )
