"""The first member's side of the copying: finds each finished save, and has every member adopt it."""

import asyncio
import collections
import dataclasses
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from ..model.file_names import may_hold_state
from . import rules
from .finished import PATIENCE, Changes, Judge, Looks, holds_state
from .model import Answer, Call, CopyFailed, File, Lessons, Save, Stage

T = TypeVar("T")
LARGE = 16 << 20
"""Bytes from which a file is sent early."""
_READ_UNSEEN = (".safetensors", ".h5", ".hdf5")
"""Python does not notice when these are opened."""


class Leader:
    """Leads one attempt of `run`. `epoch` is the operator's time at the launch, which puts a later run's saves ahead.

    `not_resumed` is set to the run's save that this attempt had, once the ranks have begun without reading it.
    """

    def __init__(
        self,
        ask: Callable[[str, Call], Awaitable[Answer]],
        run: str,
        attempt: int,
        members: tuple[str, ...],
        epoch: int,
        clock: Callable[[], float],
    ) -> None:
        self.seconds_to_look = 0.0
        self.not_resumed: Save | None = None
        self._ask, self._run, self._attempt, self._members, self._clock = ask, run, attempt, members, clock
        self._epoch = epoch + attempt
        self._base = Save()
        self._start: Save | None = None
        """The save that the attempt began with, until it is known what the ranks made of it."""
        self._judge = Judge()
        self._keep: dict[str, int] = {}
        self._first_step = self._finite_losses = 0
        self._waiting_since: float | None = None
        self._anew_after: int | None = None
        """The number of the save that the attempt began with, while it has neither resumed nor saved after a step."""

    async def align(self, stage: Stage, fresh: bool = False, from_save: int | None = None, launch: str = "") -> None:
        """Give all members the same contents: the newest save, with whatever was finished since.

        With `fresh` they are empty instead, and with `from_save` they are those of an earlier save.
        Both happen only once for one `launch`, whichever node leads its later attempts.
        """
        looks = await self._look(stage)
        self._epoch = max(self._epoch, self._base.version.epoch + 1)
        disks = list(rules.disks(looks))
        if launch and launch == self._base.launch:
            fresh, from_save = False, None
        if fresh:
            await _all(self._call(node, Call("set-aside"), stage) for node in disks)
            await self._spread(self._in_place_of_base(Save(), looks, launch), {}, looks, stage, disks)
        else:
            is_launch = stage == "opening" and self._attempt == 1
            changes = await asyncio.to_thread(rules.between_attempts, self._base, looks, is_launch)
            if (captured := await self._capture(changes, stage)) is None:
                raise CopyFailed(self._members[0], "another program is writing to them")
            await self._take(captured, looks, stage)
        if from_save is not None:
            if from_save != self._base.number:
                self._keep["set-back"] = self._base.number
            await self._go_back(from_save, await self._look(stage), stage, launch)
        await _all(self._call(node, Call("finish"), stage) for node in self._members)
        self._start = self._base if self._base.checkpoint else None
        self._anew_after = self._base.number

    async def _go_back(self, number: int, looks: Looks, stage: Stage, launch: str) -> None:
        disks = rules.disks(looks)
        holders = [node for node, look in disks.items() if number in look.held]
        if not holders or not (save := (await self._call(holders[0], Call("describe", number=number), stage)).save):
            raise CopyFailed(self._members[0], f"none of {', '.join(self._members)} holds save {number}")
        await self._spread(self._in_place_of_base(save, looks, launch), {}, looks, stage, list(disks), holders)

    def _in_place_of_base(self, save: Save, looks: Looks, launch: str) -> Save:
        """Give `save` the newest version of all, so that a node that is away takes it too when it comes back."""
        newest = rules.successor(self._base, self._epoch, secrets.token_hex(8), self._members)
        save = dataclasses.replace(save, version=newest.version, ancestors=newest.ancestors, members=newest.members)
        number = save.number if save.number == self._base.number else _next_number(looks)
        return dataclasses.replace(save, number=number, run=self._run, launch=launch)

    async def copy_finished_save(self) -> bool:
        """Take one look while the ranks train. True where they have saved, and all members now hold that."""
        looks = await self._look("training")
        changes, loose = await asyncio.to_thread(rules.news, self._base, looks)
        self._note_what_to_keep(looks, changes)
        # First, so that no failure to copy leaves a rank waiting.
        await _all(self._call(node, Call("release"), "training") for node in self._waits_that_end(looks, changes))
        return await self._disown_set_up(looks) or await self._follow(looks, changes, loose)

    async def _disown_set_up(self, looks: Looks) -> bool:
        """Mark a save from before the first step as nothing to resume from. It is a cache or the like."""
        base = self._base
        if base.step and base.number != self._anew_after:
            self._anew_after = None
        if self._anew_after in (None, base.number) or not all(look.ranks.steps for look in looks.values()):
            return False
        save = rules.successor(base, self._epoch, secrets.token_hex(8), self._members)
        await self._spread(dataclasses.replace(save, checkpoint=""), {}, looks, "training", list(rules.disks(looks)))
        self._anew_after = base.number
        return True

    async def _follow(self, looks: Looks, changes: Changes, loose: Changes) -> bool:
        before = self._base
        move = await asyncio.to_thread(self._judge.decide, self._base, changes, looks, self._clock())
        disks = rules.disks(looks)
        if move.do == "take":
            if (captured := await self._capture({**loose, **move.changes}, "training")) is not None:
                self._judge.taken(self._clock())
                await self._take(captured, looks, "training")
            return self._base.number != before.number
        if self._judge.question is not None:
            return False
        # Copied while the rest of the save is awaited, so that it is safe from the next one and can leave at once.
        closed = {p: c for p, c in changes.items() if c.file and not c.open and c.whole is not False}
        await self._send_early(closed, list(disks))
        began, is_captured = self._clock(), await self._capture(closed, "training") is not None
        if self._waiting_since:
            # Time spent copying is no reason to give up.
            self._waiting_since += self._clock() - began
        if is_captured and move.do == "ask":
            await _all(self._call(node, Call("question"), "training") for node in self._members)
            self._judge.question = move.changes
            return False
        if behind := [node for node, look in disks.items() if look.version != self._base.version]:
            await self._spread(self._base, {}, looks, "training", behind)
        if move.stuck:
            file = changes[move.stuck].file if move.stuck in changes else None
            raise CopyFailed(
                file.writer if file else self._members[0], f"{move.stuck} stays open, cut short or missing"
            )
        return bool(behind)

    def _waits_that_end(self, looks: Looks, changes: Changes) -> list[str]:
        """The nodes whose waiting ranks may go on: their files are there, or are not going to be."""
        waiting = {path for look in looks.values() for path in look.ranks.waiting}
        is_coming = changes and ("" in waiting or not waiting.isdisjoint(changes))
        is_behind = any(looks[look.disk].version != self._base.version for look in looks.values() if look.ranks.waiting)
        if waiting and (is_coming or is_behind):
            self._waiting_since = self._waiting_since or self._clock()
            if self._clock() - self._waiting_since <= 2 * PATIENCE:
                return []
        self._waiting_since = None
        return [node for node, look in looks.items() if look.ranks.waiting]

    def _note_what_to_keep(self, looks: Looks, changes: Changes) -> None:
        ranks = [look.ranks for look in looks.values()]
        has_clock = any(each.steps for each in ranks)
        if (start := self._start) and (all(each.steps for each in ranks) or holds_state(changes)):
            read, restored = rules.resumption(start, looks)
            # Before the first step, a script may write its files anew and only then load the old ones.
            if has_clock or read or self._base.number != start.number:
                self._judge_start(start, read, restored or not has_clock, restored)
        finite = sum(each.finite_losses for each in ranks)
        if any(each.loss_is_nan for each in ranks):
            if "finite-loss" in self._keep:
                self._keep["before-nan"] = self._keep["finite-loss"]
        elif finite > self._finite_losses:
            self._keep["finite-loss"] = self._base.number
        self._finite_losses = finite

    def _judge_start(self, start: Save, read: bool, has_state: bool, restored: bool) -> None:
        self._start = None
        would_show = any(
            may_hold_state(p) and f.has_contents and not p.endswith(_READ_UNSEEN) for p, f in start.files.items()
        )
        if read or restored:
            self._first_step, self._anew_after = start.step or 0, None
        if read and has_state:
            return
        if not start.belongs_to(self._run, self._attempt):
            self._keep["earlier-run"] = start.number
        elif read or restored or not would_show:
            self._keep["maybe-not-resumed"] = start.number
        else:
            self._keep["not-resumed"], self.not_resumed = start.number, start

    async def _call(self, node: str, call: Call, stage: Stage) -> Answer:
        call = dataclasses.replace(call, attempt=self._attempt, members=self._members, stage=stage)
        if (answer := await self._ask(node, call)).problem:
            raise CopyFailed(node, answer.problem)
        return answer

    async def _look(self, stage: Stage) -> Looks:
        """Every member's look. The newest save that any holds becomes the base."""
        began = self._clock()
        lessons = Lessons(self._first_step, {**self._keep}, tuple(self._judge.moving))
        call = Call("look", lessons=lessons if stage == "training" or self._keep else None)
        answers = await _all(self._call(node, call, stage) for node in self._members)
        self.seconds_to_look = self._clock() - began
        looks = {node: answer.look for node, answer in zip(self._members, answers, strict=True) if answer.look}
        holder = max((look.disk for look in looks.values()), key=lambda node: looks[node].version)
        if looks[holder].version != self._base.version:
            self._base = (await self._call(holder, Call("describe"), stage)).save or Save()
        return looks

    async def _send_early(self, closed: Changes, nodes: list[str]) -> None:
        """Keep the link busy while the writer captures the save: one peer begins to fetch its first large file."""
        large = [(c.file.mtime, path, c.file) for path, c in closed.items() if c.file and c.file.size >= LARGE]
        if large and len(nodes) > 1:
            _, path, file = min(large)
            peer = next(node for node in nodes if node != file.writer)
            await self._call(peer, Call("fetch-early", files={path: file}), "training")

    async def _capture(self, changes: Changes, stage: Stage) -> Changes | None:
        """Have the writers copy `changes` into their stores. None where the ranks have begun another save."""
        wanted: dict[str, dict[str, File]] = {}
        for path, change in changes.items():
            if change.file:
                wanted.setdefault(change.file.writer, {})[path] = change.file
        answers = await _all(self._call(node, Call("capture", files=files), stage) for node, files in wanted.items())
        captured = {path: file for answer in answers for path, file in answer.files.items()}
        if any(change.file != captured.get(path) for path, change in changes.items() if not change.loose):
            return None
        loose = {p: dataclasses.replace(c, file=captured[p]) for p, c in changes.items() if c.loose and p in captured}
        return {path: change for path, change in changes.items() if not change.loose} | loose

    async def _take(self, changes: Changes, looks: Looks, stage: Stage) -> None:
        """Have all members adopt the base with `changes`, which have been captured."""
        save = self._base
        if changes:
            first_step = self._first_step if stage == "training" else max(look.first_step for look in looks.values())
            # What an earlier run left unsettled is not this run's to resume from.
            run = "earlier" if stage == "opening" and self._attempt == 1 else self._run
            save = rules.successor(save, self._epoch, secrets.token_hex(8), self._members)
            arguments = save, changes, _next_number(looks), run, first_step, self._clock()
            save = await asyncio.to_thread(rules.with_changes, *arguments)
        await self._spread(save, changes, looks, stage, list(rules.disks(looks)))

    async def _spread(
        self, save: Save, changes: Changes, looks: Looks, stage: Stage, nodes: list[str], holders: Iterable[str] = ()
    ) -> None:
        """Have `nodes` adopt `save`, which is the base with `changes`, or else has the files that `holders` have."""
        files = {path: change.file for path, change in changes.items() if change.file}
        written: collections.Counter[str] = collections.Counter()
        for file in files.values():
            written[file.writer] += file.size + 1
        current = (node for node, look in looks.items() if look.disk == node and look.version == self._base.version)
        sources = [*(node for node in nodes if written[node]), *holders, *current]

        def own(node: str) -> dict[str, File]:
            """The files that the node wrote for this save, including those where another node's version won."""
            rivals = {p: c.file for p, c in looks[node].changes.items() if c.file and p in files and not c.loose}
            return rivals | {path: file for path, file in files.items() if file.writer == node}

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


def _next_number(looks: Looks) -> int:
    return 1 + max(number for look in looks.values() for number in look.held)
