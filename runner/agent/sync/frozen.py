"""The frozen code of a workdir's queued runs, in `.rankdeck/frozen`: a listing for each id, and each content once.

A run claims its code before it is queued, with a copy of the listing named `CODE.RUN`. No record names the code yet
at that point, and `clean` must not take it away.
"""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator

from ..base import places
from ..base.files import write_whole
from ..base.wire import Refusal
from . import files, listing, receive
from .batches import read_batches
from .listing import ListedFile
from .plan import Write
from .receive import Session, Status
from .store import Store

FROZEN_AT = 10**18
"""Every frozen file's modification time, in 2001. A write moves it, so one `stat` shows that a file is unchanged."""
_CLAIM_LIFETIME = 86400


def store_of(workdir: str) -> Store:
    return Store(workdir, str(places.expand(workdir) / files.STORE / "frozen"))


def claim(workdir: str, code: str, run: str) -> bool:
    """Keep frozen code for `run`, which is about to be queued. False if the code is not here."""
    store = store_of(workdir)
    with contextlib.suppress(FileNotFoundError), store.lock_file("transfer") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.copyfile(store.stage(code), store.stage(f"{code}.{run}"))
        return True
    return False


def files_of(workdir: str, code: str) -> tuple[str, list[str]]:
    """The store's folder, and the paths in it that make up `code`."""
    store = store_of(workdir)
    objects = {store.object(entry.content) for entry in entries_of(store, code) if files.is_file(entry.content)}
    return store.folder, [os.path.relpath(path, store.folder) for path in (*objects, store.stage(code))]


def take_in(workdir: str, folder: str, code: str, run: str) -> None:
    """Add `code` from `folder`, which holds a copy of another node's `files_of` it, and claim it for `run`."""
    store, copy = store_of(workdir), Store(workdir, str(places.expand(folder)))
    Store(workdir).create()
    store.create()
    with store.lock_file("transfer") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for entry in entries_of(copy, code):
            if files.is_file(entry.content) and not holds(store, entry) and holds(copy, entry):
                os.replace(copy.object(entry.content), store.object(entry.content))
                set_time_and_mode(store.object(entry.content), read_only(entry.mode))
        for name in (code, f"{code}.{run}"):
            shutil.copyfile(copy.stage(code), store.stage(name))
    shutil.rmtree(copy.folder)


def entries_of(store: Store, code: str) -> list[ListedFile]:
    try:
        with open(store.stage(code), "rb") as file:
            return listing.unpack(file.read()).entries
    except (FileNotFoundError, *listing.DAMAGED):
        raise Refusal(f"The run's frozen code is gone from {store.folder}.", "Queue it again.") from None


def is_unchanged(status: os.stat_result | None, entry: ListedFile) -> bool:
    return status is not None and (status.st_size, status.st_mtime_ns) == (entry.size, FROZEN_AT)


def holds(store: Store, entry: ListedFile) -> bool:
    """Whether the store has the entry's content. A new file is checked and made read-only; a damaged one is dropped."""
    status = files.status_of(path := store.object(entry.content))
    if not status or is_unchanged(status, entry):
        return bool(status)
    if files.hash_file(path) != entry.content:
        os.unlink(path)
        return False
    set_time_and_mode(path, read_only(entry.mode))
    return True


def read_only(mode: int) -> int:
    return mode & 0o111 | 0o444


def set_time_and_mode(path: str, mode: int) -> None:
    # A Windows drive in WSL may refuse both.
    with contextlib.suppress(PermissionError):
        os.utime(path, ns=(FROZEN_AT, FROZEN_AT))
        os.chmod(path, mode)


def offer(workdir: str, code: str, run: str, packed: bytes) -> Iterator[Status | None]:
    """Keep the listing under the id `code` and say `done`, or else say `open` and take the contents that are missing.

    The code is claimed for `run`. What the workdir has is copied from there, and so does not travel.
    """
    store = store_of(workdir)
    Store(workdir).create()
    store.create()
    with store.lock_file("transfer") as lock:
        yield from receive.await_turn(lock)
        write_whole(store.stage(f"{code}.{run}"), packed)
        session = Session(store, code, packed, overwrite=False)
        entries = session.listing.entries
        for number, start in _missing(session):
            entry = entries[number]
            if files.has_size(path := f"{store.root}/{entry.path}", entry.size) and os.access(path, os.R_OK):
                for batch in read_batches(store.root, [(number, entry.path, start, entry.size)]):
                    session.intake.take(batch)
                    yield None
        if wanted := _missing(session):
            yield from receive.hold_open(session, Status("open", session.id, wanted))
            return
        write_whole(store.stage(code), packed)
    yield Status("done")


def _missing(session: Session) -> list[tuple[int, int]]:
    distinct = {entry.content: entry for entry in session.listing.entries if files.is_file(entry.content)}
    lacking = [(Write(entry, None), 0) for entry in distinct.values() if not holds(session.store, entry)]
    return session.intake.shortfall(lacking, f"{receive.MAKE_ROOM} `rankdeck clean` removes ended runs.")


def free(workdir: str, needed: list[str], removed: list[str]) -> int:
    """Delete the frozen code that is neither `needed` nor claimed, and return its size. `removed` are runs' ids."""
    store = store_of(workdir)
    if not os.path.isdir(store.stages):
        return 0
    with store.lock_file("transfer") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stages, oldest = list(os.scandir(store.stages)), time.time() - _CLAIM_LIFETIME
        claims = {each.name: each.name.partition(".")[::2] for each in stages if each.stat().st_mtime > oldest}
        claims = {name: (code, run) for name, (code, run) in claims.items() if run and run not in removed}
        kept = {*needed, *claims, *(code for code, _ in claims.values())}
        contents: set[str] = set()
        for stage in stages:
            if stage.name in kept:
                with contextlib.suppress(Refusal):
                    contents.update(entry.content for entry in entries_of(store, stage.name))
            else:
                os.unlink(stage)
        freed = 0
        for item in list(os.scandir(store.objects)):
            if item.name.partition(".")[0] not in contents:
                freed += item.stat().st_size
                os.unlink(item)
        return freed
