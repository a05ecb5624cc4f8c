"""Copies one save into the store of a node that is no member of the run, so that the run can go on there.

The caller moves the bytes. The save is written into the shared paths before the next attempt, as any newer one is.
"""

import os
import shutil

from ..base import places
from ..base.wire import Refusal
from ..model.record import HeldSave
from ..sync.outputs import Found
from .model import Save
from .store import Store


def describe(workdir: str, roots: tuple[str, ...], number: int | None) -> Save:
    """The save with that number, or the newest. The newest has no files if there is none."""
    store = Store(places.expand(workdir), roots)
    store.refresh()
    if number is not None and number not in store.saves:
        raise Refusal(f"save {number} is gone")
    return store.save if number is None else store.saves[number]


def lacking(workdir: str, roots: tuple[str, ...], save: Save) -> list[Found]:
    """The files that this node needs for `save`, by their paths from the workdir of any node that holds it."""
    store = Store(root := places.expand(workdir), roots)
    store.arrive()
    store.leave()
    store.open()
    missing = store.missing(save)
    store.require_room(sum(file.size for file in missing.values()))
    blobs = {store.blob(file.blob(path)): file.size for path, file in missing.items()}
    return [Found(str(blob.relative_to(root)), 0o600, size) for blob, size in blobs.items()]


def take_in(workdir: str, roots: tuple[str, ...], save: Save, folder: str) -> tuple[HeldSave, ...]:
    """Make `save` the newest here, once what was `lacking` has been copied into `folder`. Returns the saves held."""
    store, copied = Store(root := places.expand(workdir), roots), places.expand(folder)
    store.refresh()
    for path, file in store.missing(save).items():
        blob = store.blob(file.blob(path))
        os.replace(copied / blob.relative_to(root), blob)
    store.commit(save, store.placed)
    shutil.rmtree(copied, ignore_errors=True)
    return store.held()
