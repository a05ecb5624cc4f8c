"""Fetches one node's files into one folder. Nothing that the node says is trusted."""

import asyncio
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from ..agent.base.files import try_lock
from ..agent.base.wire import Refusal
from ..agent.sync import files, outputs
from ..agent.sync.batches import Batch, Intake, Part
from ..agent.sync.commit import Mover
from ..agent.sync.listing import ListedFile, Listing
from ..agent.sync.outputs import Flaw, Found
from ..agent.sync.plan import Reason, SyncPlan
from ..agent.sync.store import Store
from ..errors import RankdeckError
from ..nodes.agent import Agent
from . import unfinished
from .cache import Cache

T = TypeVar("T")
MOST_FILES = 1_000_000
_DEEPEST, _LONGEST = 200, 4096
_MARKER_TEXT = "`rankdeck pull` fetched this folder. This file keeps `rankdeck sync` from sending it back.\n"
_CHANGED = "it changed on the node meanwhile; pull again"
_REASONS: dict[Reason, str] = {
    "edited": "you changed the copy here",
    "foreign": "a different file is here, which pull did not write",
    "in-the-way": "a link, file or folder here is in its way",
    "unsteady": _CHANGED,
}


class Gauge(Protocol):
    def expect(self, count: int) -> None: ...

    def advance(self, count: int) -> None: ...


@dataclass
class Fetched:
    """`missed` gives the reason for each file that is not as on the node; `clashes` says if --overwrite would help.

    `links` lead out of the folder, and so were left on the node. `absent` are the given paths that it lacks.
    `copies` counts its shared files that were fetched from another node.
    """

    folder: Path
    found: int = 0
    copies: int = 0
    written: int = 0
    size: int = 0
    missed: dict[str, str] = field(default_factory=dict)
    clashes: bool = False
    links: dict[str, str] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    backup: str = ""


def _pages(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + outputs.PAGE] for start in range(0, len(items), outputs.PAGE))


def _is_name(text: str) -> bool:
    try:
        return 0 < len(os.fsencode(text)) < _LONGEST and "\0" not in text
    except UnicodeError:
        return False


def is_safe(path: str) -> bool:
    """Whether a node may write `path` here: inside the folder, and no .git or cluster.toml, which name programs."""
    parts = path.casefold().split("/")
    return _is_name(path) and files.is_plain(path) and len(parts) < _DEEPEST and files.NEVER.isdisjoint(parts)


def stays_inside(path: str, target: str) -> bool:
    """Whether a link stays in the folder. `..` may only start the target: after a link it could lead anywhere."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    climbs = parts.count("..")
    return _is_name(target) and target[0] != "/" and ".." not in parts[climbs:] and climbs <= path.count("/")


class SharedCopies:
    """Gives each version of a file under the `shared` paths to the first of `nodes` that has it."""

    def __init__(self, shared: Sequence[str], nodes: Iterable[str]) -> None:
        self._shared, self._listed = shared, {node: asyncio.Event() for node in nodes}
        self._taken: set[tuple[str, int, int]] = set()

    async def sift(self, node: str, found: dict[str, Found], folder: Path) -> dict[str, Found]:
        """`found` without what an earlier node has too. A copy that is in `folder` already is kept up to date."""
        for earlier in itertools.takewhile(lambda other: other != node, self._listed) if self._shared else ():
            await self._listed[earlier].wait()
        versions = {p: (p, f.size, f.modified // 1000) for p, f in found.items() if files.within(p, self._shared)}
        twice = {path for path, version in versions.items() if version in self._taken and not (folder / path).exists()}
        self._taken.update(versions.values())
        self.pass_over(node)
        return {path: file for path, file in found.items() if path not in twice}

    def pass_over(self, node: str) -> None:
        self._listed[node].set()


class Fetch:
    def __init__(
        self,
        agent: Agent,
        workdir: str,
        folder: Path,
        overwrite: bool,
        gauge: Gauge,
        copies: SharedCopies | None = None,
    ) -> None:
        self._copies = copies
        self._agent, self._workdir, self._overwrite, self._gauge = agent, workdir, overwrite, gauge
        self._store = Store(str(folder))
        self.result = Fetched(folder)

    def _lie(self, what: str) -> RankdeckError:
        return RankdeckError(f"{self._agent.node} sent {what}, so nothing was fetched from it.")

    async def perform(self, paths: Sequence[str], inputs: Sequence[str] = ()) -> Fetched:
        """Fetch `paths`; without any, all that was not sent as the project or as one of `inputs`."""
        if paths:
            self.result.absent = await self._agent.call(outputs.absent, self._workdir, list(paths))
        found = await self._find(paths, inputs)
        if self._copies:
            count, found = len(found), await self._copies.sift(self._agent.node, found, self.result.folder)
            self.result.copies = count - len(found)
        if not found:
            return self.result
        entries = await self._entries(found, paths)
        try:
            self._store.create()
            with contextlib.suppress(FileExistsError), (self.result.folder / files.OUTPUT_MARKER).open("x") as marker:
                marker.write(_MARKER_TEXT)
            with self._store.lock_file("transfer") as lock:
                if not try_lock(lock):
                    raise Refusal(f"Another pull is writing to {self.result.folder}.", "Wait for it to end.")
                await self._transfer(entries, found)
        except Refusal as refusal:
            raise RankdeckError(refusal.message, refusal.fix) from None
        except OSError as error:
            raise RankdeckError(
                f"Cannot write {error.filename or self.result.folder}: {error.strerror}.",
                "Mend that, or choose another folder with --to.",
            ) from None
        return self.result

    async def _find(self, paths: Sequence[str], inputs: Sequence[str]) -> dict[str, Found]:
        found: dict[str, Found] = {}
        finding = self._agent.stream(outputs.find, self._workdir, list(paths), list(inputs))
        async with contextlib.aclosing(finding) as pages:
            async for page in pages:
                self.result.found += len(page)
                if self.result.found > MOST_FILES:
                    raise RankdeckError(f"{self._agent.node} has over {MOST_FILES:,} files.", "Name a PATH.")
                for file in page:
                    if file.error:
                        self.result.missed[file.path] = f"it cannot be read on the node: {file.error}"
                    elif not is_safe(file.path) or file.size < 0 or abs(file.modified) >= 1 << 63:
                        raise self._lie(f"an impossible file, {file.path[:200]!r}")
                    elif file.link is not None and not stays_inside(file.path, file.link):
                        self.result.links[file.path] = file.link
                    elif file.path != files.OUTPUT_MARKER:
                        found[file.path] = file
        # A link that is also named, and so followed, comes as the folder that it stands for.
        folders = await asyncio.to_thread(lambda: {above for path in found for above in files.ancestors(path)})
        return {path: file for path, file in found.items() if path not in folders}

    async def _entries(self, found: dict[str, Found], paths: Sequence[str]) -> list[ListedFile]:
        """List `found` with checksums. The node reads only the files that have changed since the last pull."""
        cache = await asyncio.to_thread(Cache, "pulled", self._store.root, self._workdir, tuple(paths))
        entries = []
        for page in _pages(list(found.values())):
            keys = {file.path: f"{file.stamp}:{file.path}" for file in page if file.link is None}
            known = {path: cache.stored[key] for path, key in keys.items() if key in cache.stored}
            if unknown := {path: found[path].size for path in keys if path not in known}:
                async for digests in self._agent.stream(outputs.contents, self._workdir, unknown):
                    known |= digests
            for file in page:
                if file.link is not None:
                    entries.append(ListedFile(file.path, files.LINK + file.link, 0, 0))
                elif file.path not in known:
                    self.result.missed[file.path] = _CHANGED
                elif not re.fullmatch("[0-9a-f]{64}", content := known[file.path]):
                    raise self._lie("an impossible checksum")
                else:
                    entries.append(ListedFile(file.path, content, file.mode & 0o755 | 0o400, file.size))
                    if file.stamp:
                        cache.used[keys[file.path]] = content
            await asyncio.sleep(0)
        await asyncio.to_thread(cache.save)
        return entries

    def _plan(self, entries: list[ListedFile]) -> SyncPlan:
        # Everything fetched before is kept: a checkpoint that the node has since deleted may be the last copy.
        manifest = self._store.read_manifest().files
        return SyncPlan(self._store.root, Listing(entries, list(manifest), []), manifest, self._overwrite)

    async def _transfer(self, entries: list[ListedFile], found: dict[str, Found]) -> None:
        intake = Intake(self._store, entries)
        flaws: dict[str, Flaw] = {}

        def prepare() -> tuple[list[Part], list[str]]:
            plan = self._plan(entries)
            self._store.sweep({write.entry.content for write in plan.writes})
            remedy = "Free some space, name a PATH, or choose another folder with --to."
            wanted = intake.shortfall(plan.copies(), remedy)
            parts = [(number, entries[number].path, start, entries[number].size) for number, start in wanted]
            return parts, unfinished.at_risk(plan)

        def finish() -> None:
            plan = self._plan(entries)
            intake.complete(plan)
            self.result.missed |= unfinished.hold_back(self._store, plan, flaws, self._overwrite)
            mover = Mover(self._store, plan, {path: file.modified for path, file in found.items()})
            mover.move_in("")
            self.result.written, self.result.backup = mover.written, mover.backup
            self.result.missed |= {path: _REASONS[reason] for path, reason in plan.differences.items()}
            self.result.clashes = bool(set(plan.differences.values()) - {"unsteady"})

        parts, at_risk = await _finishing(prepare)
        # Asked after the checksums were taken, so that those of a finished file are known to be of the whole of it.
        for paths in _pages(at_risk):
            flaws |= await self._agent.call(outputs.flaws, self._workdir, [found[path] for path in paths])
        self._gauge.expect(sum(end - start for _, _, start, end in parts))
        for page in _pages(parts):
            await self._download(page, intake)
        await _finishing(finish)

    async def _download(self, parts: Sequence[Part], intake: Intake) -> None:
        due = {number: end - start for number, _, start, end in parts}
        async with contextlib.aclosing(self._agent.stream(outputs.read, self._workdir, list(parts))) as batches:
            async for batch in batches:
                self._check(batch, due)
                await _finishing(functools.partial(intake.take, batch))
                self.result.size += len(batch.data)
                self._gauge.advance(len(batch.data))

    def _check(self, batch: Batch, due: dict[int, int]) -> None:
        for number, length in batch.pieces:
            if not 0 <= length <= due.get(number, -1):
                raise self._lie("more than was asked for")
            due[number] -= length


async def _finishing(work: Callable[[], T]) -> T:
    """Run `work` in a thread. Even when cancelled, wait for it: the folder's lock must outlast it."""
    thread = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(thread)
    finally:
        await asyncio.wait([thread])
