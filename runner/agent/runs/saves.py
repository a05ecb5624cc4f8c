"""The node's half of `clean --saves`: what a workdir keeps beside its newest saves, and freeing that."""

import shutil
from dataclasses import dataclass

from ..base import places
from ..shared.store import stores_in


@dataclass(frozen=True)
class Kept:
    """The number of earlier `saves` and the bytes that only they take; the bytes of the files in `.rankdeck/kept`."""

    saves: int
    in_saves: int
    set_aside: int


def measure(workdir: str) -> Kept:
    stores = stores_in(folder := places.expand(workdir))
    set_aside = sum(path.lstat().st_size for path in folder.glob(".rankdeck/kept/*/**/*") if not path.is_dir())
    return Kept(sum(len(store.saves) - 1 for store in stores), sum(store.freed_by() for store in stores), set_aside)


def free(workdir: str) -> None:
    for store in stores_in(folder := places.expand(workdir)):
        store.let_go()
    if (kept := folder / ".rankdeck/kept").exists():
        shutil.rmtree(kept)
