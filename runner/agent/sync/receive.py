"""One sync as the node sees it: `survey` says what is missing, `receive` stores it, and `finish` uses it."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from .. import places
from ..boot import machine_identity
from ..wire import Refusal
from . import commit, files, listing
from .plan import Plan, Reason
from .store import PARTIAL, Manifest, Store

NAMED_DIFFERENCES = 20
# For the manifest and a run's first logs.
_SPARE_BYTES = 1 << 20


@dataclass(frozen=True)
class Origin:
    """The project's folder on the operator's machine."""

    machine: str
    device: int
    inode: int
    changed: int


@dataclass(frozen=True)
class Differences:
    """The files that are not as in the project: how many, and the first few."""

    count: int = 0
    named: dict[str, Reason] = field(default_factory=dict)


@dataclass(frozen=True)
class Status:
    """`unsure` asks for the listing, and `busy` means that another sync is being waited for.

    With `open`, the node wants the listing's entries numbered `wanted`, and holds the first bytes of the `begun`.
    """

    state: Literal["same-folder", "unsure", "busy", "open", "done"]
    session: str = ""
    wanted: list[int] = field(default_factory=list)
    begun: dict[str, int] = field(default_factory=dict)
    sources: Differences = Differences()
    others: Differences = Differences()
    written: int = 0
    removed: int = 0
    backup: str = ""


def _with_differences(
    found: dict[str, Reason], written: int = 0, removed: int = 0, backup: str = ""
) -> Status:
    def summary(paths: list[str]) -> Differences:
        return Differences(len(paths), {path: found[path] for path in sorted(paths)[:NAMED_DIFFERENCES]})

    sources = summary([path for path in found if files.is_source(path)])
    others = summary([path for path in found if not files.is_source(path)])
    return Status("done", sources=sources, others=others, written=written, removed=removed, backup=backup)


class _Session:
    def __init__(self, store: Store, version: str, packed: bytes, overwrite: bool) -> None:
        self.store, self.version, self.packed, self.overwrite = store, version, packed, overwrite
        self.listing = listing.unpack(packed)
        self.over = threading.Event()
        self.turn = threading.Condition()
        self.batches = 0
        self.digest = hashlib.sha256()
        self.digest_of = -1

    def plan(self) -> Plan:
        return Plan(self.store.root, self.listing, self.store.read_manifest().files, self.overwrite)

    def append(self, number: int, data: memoryview) -> None:
        entry = self.listing.entries[number]
        partial = f"{self.store.objects}/{entry.content}{PARTIAL}"
        with open(partial, "a+b") as file:
            if self.digest_of != number:
                self.digest, self.digest_of = hashlib.sha256(), number
                if file.tell():
                    file.seek(0)
                    while block := file.read(files.BLOCK):
                        self.digest.update(block)
            file.write(data)
            self.digest.update(data)
            if file.tell() < entry.size:
                return
        if self.digest.hexdigest() != entry.content:
            os.unlink(partial)
            raise Refusal(
                f"{entry.path} changed while it was being copied.",
                "Try again. If a program keeps writing it, list it in .gitignore or in the job's `exclude`.",
            )
        os.replace(partial, self.store.object(entry.content))


_sessions: dict[str, _Session] = {}


def is_origin(workdir: str, origin: Origin) -> bool:
    """Whether the workdir is the operator's project folder itself, on this machine or on a shared disk."""
    try:
        status = places.expand(workdir).stat()
    except OSError:
        return False
    return status.st_ino == origin.inode and (
        status.st_ctime_ns == origin.changed
        or (status.st_dev == origin.device and machine_identity() == origin.machine)
    )


def survey(
    workdir: str, origin: Origin, version: str, packed: bytes | None, overwrite: bool
) -> Iterator[Status | None]:
    """After `open`, the stream keeps other syncs out of the folder until `finish`, or until it is dropped."""
    if is_origin(workdir, origin):
        yield Status("same-folder")
        return
    store = Store(workdir)
    store.create()
    with store.lock_file("transfer") as lock:
        while not _try_lock(lock):
            yield Status("busy")
            time.sleep(0.1)
        with store.changing():
            status, session = _assess(store, version, packed, overwrite)
        if session:
            _sessions[status.session] = session
            try:
                yield status
                while not session.over.wait(0.2):
                    yield None
            finally:
                del _sessions[status.session]
                with session.turn:
                    session.over.set()
                    session.turn.notify_all()
            return
    yield status


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _assess(
    store: Store, version: str, packed: bytes | None, overwrite: bool
) -> tuple[Status, _Session | None]:
    manifest = store.read_manifest()
    if manifest.version == version and manifest.whole and _untouched(store.root, manifest):
        store.sweep(())
        return Status("done"), None
    if packed is None:
        return Status("unsure"), None
    session = _Session(store, version, packed, overwrite)
    plan = Plan(store.root, session.listing, manifest.files, overwrite)
    store.sweep({write.entry.content for write in plan.writes})
    if not plan.changes:
        if (settled := Manifest(plan.known, version, plan.whole)) != manifest:
            store.write_manifest(settled)
        return _with_differences(plan.differences), None
    wanted, begun = _shortfall(session, plan)
    if plan.known != manifest.files:
        # What was adopted need not be read again.
        store.write_manifest(Manifest(plan.known))
    return Status("open", os.urandom(8).hex(), wanted, begun), session


def _untouched(root: str, manifest: Manifest) -> bool:
    folder = os.open(root, os.O_RDONLY)
    try:
        for path, known in manifest.files.items():
            status = os.lstat(path, dir_fd=folder)
            if files.stamp(status) != known.stamp and not (
                known.content == files.FOLDER and stat.S_ISDIR(status.st_mode)
            ):
                return False
    except OSError:
        return False
    finally:
        os.close(folder)
    return True


def _shortfall(session: _Session, plan: Plan) -> tuple[list[int], dict[str, int]]:
    """What has yet to be sent. Raises Refusal where it would not fit."""
    store, disk = session.store, os.statvfs(session.store.objects)
    held = {item.name: item.stat(follow_symlinks=False).st_size for item in os.scandir(store.objects)}
    numbers = {entry.path: number for number, entry in enumerate(session.listing.entries)}
    wanted, begun, needed = [], {}, _SPARE_BYTES + 400 * len(numbers)
    for (entry, _), copy in plan.copies():
        if not files.is_file(entry.content) or held.get(f"{entry.content}.{copy}") == entry.size:
            continue
        needed += entry.size + -entry.size % max(1, disk.f_frsize)
        if not copy:
            wanted.append(numbers[entry.path])
            if size := held.get(f"{entry.content}{PARTIAL}"):
                begun[entry.content] = size = min(size, entry.size)
                os.truncate(f"{store.objects}/{entry.content}{PARTIAL}", size)
                needed -= size
    fix = "Free some space, choose another `workdir`, or list big files in .gitignore or the job's `exclude`."
    if disk.f_blocks and needed > (free := disk.f_bavail * disk.f_frsize):
        raise Refusal(
            f"There is no room in {store.root}: the sync needs {needed / 2**20:,.1f} MiB "
            f"and {free / 2**20:,.1f} MiB are free. Nothing was copied.",
            fix,
        )
    if disk.f_files and len(plan.writes) > disk.f_favail:
        raise Refusal(
            f"There is no room in {store.root}: its disk can hold only {disk.f_favail:,} more files, "
            f"not {len(plan.writes):,}. Nothing was copied.",
            fix,
        )
    return wanted, begun


def _find(session: str) -> _Session:
    if found := _sessions.get(session):
        return found
    raise Refusal("The sync was interrupted.", "Try again; it carries on where it stopped.")


def receive(session: str, batch: int, pieces: list[tuple[int, int]], data: bytes) -> None:
    """`data` holds the next bytes of several entries; `pieces` give each one's number and length."""
    current = _find(session)
    with current.turn:
        # Batches travel several at a time and each has a thread, but files must only ever grow at their end.
        current.turn.wait_for(lambda: current.batches == batch or current.over.is_set())
        if current.over.is_set():
            return
        rest = memoryview(data)
        for number, length in pieces:
            current.append(number, rest[:length])
            rest = rest[length:]
        current.batches += 1
        current.turn.notify_all()


def finish(session: str, defer: bool) -> Status:
    """Move the files in, or with `defer` leave them for `commit`, whose token is the project's version."""
    current = _find(session)
    store = current.store
    try:
        with store.changing():
            plan = current.plan()
            _make_copies(store, plan)
            if defer:
                commit.stage(
                    store, current.version, current.packed, current.overwrite, list(plan.differences)
                )
                return _with_differences(plan.differences, len(plan.writes), len(plan.removals))
            mover = commit.Mover(store, plan)
            mover.move_in(current.version)
            return _with_differences(plan.differences, mover.written, mover.removed, mover.backup)
    finally:
        current.over.set()


def _make_copies(store: Store, plan: Plan) -> None:
    for (entry, _), copy in plan.copies():
        if copy and files.is_file(entry.content):
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(store.object(entry.content), store.object(entry.content, copy))


def compare(workdir: str, origin: Origin, version: str, packed: bytes) -> Status:
    """For a node that gets nothing: how its files differ from the listing's. It only creates the workdir."""
    if is_origin(workdir, origin):
        return Status("same-folder")
    store = Store(workdir)
    os.makedirs(store.root, exist_ok=True)
    # Another node, with which this one shares a disk, is about to bring the folder up to date.
    if os.path.exists(store.stage(version)):
        return Status("done")
    found: dict[str, Reason] = {}
    for entry in listing.unpack(packed).entries:
        path = f"{store.root}/{entry.path}"
        if not os.path.isfile(path):
            found[entry.path] = "missing"
        elif files.is_file(entry.content) and files.hash_file(path) != entry.content:
            found[entry.path] = "foreign"
    differing = _with_differences({path: why for path, why in found.items() if why != "missing"})
    missing = _with_differences({path: why for path, why in found.items() if why == "missing"})
    return Status("done", sources=differing.sources, others=missing.sources)
