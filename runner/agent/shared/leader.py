"""The first member's side of the copying: finds each finished save, and has every member adopt it."""

import asyncio
import dataclasses
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from . import rules
from .formats import is_checkpoint, is_log
from .model import Answer, Call, Change, CopyFailed, File, Save, Stage

T = TypeVar("T")
LARGE = 16 << 20
"""Bytes from which a file is sent early."""


class Leader:
    """Leads one attempt. `epoch` is the operator's time at the launch, which puts a later run's saves ahead."""

    def __init__(
        self,
        ask: Callable[[str, Call], Awaitable[Answer]],
        attempt: int,
        members: tuple[str, ...],
        epoch: int,
        clock: Callable[[], float],
    ) -> None:
        self._ask, self._attempt, self._members, self._epoch, self._clock = (
            ask,
            attempt,
            members,
            epoch + attempt,
            clock,
        )
        self._base = Save()
        self.seconds_to_look = 0.0

    async def align(self, stage: Stage) -> None:
        """Give all members the same contents: the newest save, with whatever was finished since."""
        looks = await self._look(stage)
        self._epoch = max(self._epoch, self._base.version.epoch + 1)
        changes = rules.between_attempts(self._base, looks, is_launch=stage == "opening" and self._attempt == 1)
        files = await self._capture(changes, stage)
        if files is None:
            raise CopyFailed(self._members[0], "another program is writing to them")
        by_ranks = stage == "closing" or any(look.interrupted for look in looks.values())
        await self._spread(files, looks, stage, list(rules.disks(looks)), by_ranks)
        await _all(self._call(node, Call("finish"), stage) for node in self._members)

    async def copy_finished_save(self) -> bool:
        """Take one look while the ranks train. True where they have saved, and all members now hold that."""
        looks = await self._look("training")
        disks = rules.disks(looks)
        closed = {p: c for p, c in rules.news(self._base, disks).items() if c.whole and not c.open and c.rewrites < 2}
        await self._send_early(closed, list(disks))
        changes = rules.while_training(self._base, looks)
        if changes and (files := await self._capture(changes, "training")):
            before = self._base.time
            await self._spread(files, looks, "training", list(disks), by_ranks=True)
            return self._base.time != before
        # Copied while the rest of the save is awaited, so that it can leave as soon as that is over.
        await self._capture(closed, "training")
        if behind := [node for node, look in disks.items() if look.version != self._base.version]:
            await self._spread({}, looks, "training", behind, by_ranks=True)
        return bool(behind)

    async def _call(self, node: str, call: Call, stage: Stage) -> Answer:
        answer = await self._ask(
            node, dataclasses.replace(call, attempt=self._attempt, members=self._members, stage=stage)
        )
        if answer.problem:
            raise CopyFailed(node, answer.problem)
        return answer

    async def _look(self, stage: Stage) -> rules.Looks:
        """Every member's look. The newest save that any holds becomes the base."""
        began = self._clock()
        answers = await _all(self._call(node, Call("look"), stage) for node in self._members)
        self.seconds_to_look = self._clock() - began
        looks = {node: answer.look for node, answer in zip(self._members, answers, strict=True) if answer.look}
        holder, newest = max(rules.disks(looks).items(), key=lambda item: item[1].version)
        if newest.version != self._base.version:
            self._base = (await self._call(holder, Call("describe"), stage)).save or Save()
        return looks

    async def _send_early(self, closed: Mapping[str, Change], nodes: list[str]) -> None:
        """Keep the link busy while the writer captures the save: one peer begins to fetch its first large file."""
        large = [(-c.waited, path, c.file) for path, c in closed.items() if c.file and c.file.size >= LARGE]
        if large and len(nodes) > 1:
            _, path, file = min(large)
            peer = next(node for node in nodes if node != file.writer)
            await self._call(peer, Call("fetch-early", files={path: file}), "training")

    async def _capture(self, changes: Mapping[str, Change], stage: Stage) -> dict[str, File | None] | None:
        """Have the writers copy `changes` into their stores. None where the ranks have begun another save."""
        wanted: dict[str, dict[str, File]] = {}
        for path, change in changes.items():
            if change.file:
                wanted.setdefault(change.file.writer, {})[path] = change.file
        answers = await _all(self._call(node, Call("capture", files=files), stage) for node, files in wanted.items())
        captured = {path: file for answer in answers for path, file in answer.files.items()}
        parts = [path for path in captured if is_checkpoint(path)]
        for path, change in changes.items():
            # Of a file that is rewritten all the time any whole version will do, unless it must match another.
            any_will_do = change.rewrites > 1 and path in captured and (path not in parts or len(parts) == 1)
            if change.file and not (is_log(path) or any_will_do or change.file.looks_like(captured.get(path))):
                return None
        return {**{path: None for path, change in changes.items() if not change.file}, **captured}

    async def _spread(
        self, files: Mapping[str, File | None], looks: rules.Looks, stage: Stage, nodes: list[str], by_ranks: bool
    ) -> None:
        """Have `nodes` adopt the base with `files` changed. `by_ranks` says that the ranks made those changes."""
        base = save = self._base
        if files:
            save = rules.next_save(base, files, self._members, self._epoch, self._clock(), secrets.token_hex(8))
        holders = [node for node, look in rules.disks(looks).items() if look.version == base.version]
        written = {node: sum(f.size + 1 for f in files.values() if f and f.writer == node) for node in nodes}
        sources = [*(node for node in nodes if written[node]), *holders]

        def own(node: str) -> dict[str, File]:
            # Where several ranks wrote one file, all but one version are lost, as on a real shared disk.
            also = {p: c.file for p, c in looks[node].changes.items() if c.file and files.get(p) and not is_log(p)}
            mine = {path: file for path, file in files.items() if file and file.writer == node}
            return (also if by_ranks and (stage == "training" or node in holders) else {}) | mine

        async def adopt(node: str, first: list[str]) -> None:
            call = Call("adopt", files=own(node), save=save, sources=tuple(dict.fromkeys([*first, *sources])))
            await self._call(node, call, stage)

        # In waves that double. A first copy is safe sooner than if all shared the writer's link, and then serves too.
        waiting, failures = sorted(nodes, key=lambda node: -written[node]), []
        done: list[str] = []
        while waiting:
            wave, waiting = waiting[: max(2, len(done))], waiting[max(2, len(done)) :]
            adopting = (adopt(node, done[at : at + 1]) for at, node in enumerate(wave))
            for node, result in zip(wave, await asyncio.gather(*adopting, return_exceptions=True), strict=True):
                if result:
                    failures.append(result)
                else:
                    done.append(node)
                    self._base = save
        if failures:
            raise failures[0]


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure is raised only once every call has ended."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
