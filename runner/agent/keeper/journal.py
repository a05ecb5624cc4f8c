"""Keeps the keeper's record: in memory, on disk, and in front of whoever watches."""

import asyncio
import contextlib
import dataclasses
from typing import Any

from ..base import codec
from ..base.clock import RunClock
from ..model.record import Attempt, Incident, Notice, Record
from ..model.run_folder import RunFolder

_DETAIL_ROOM = 64_000
_MAX_INCIDENTS = 200
_MAX_ATTEMPTS = 100
_MAX_UNSENT = 8 << 20


class Journal:
    def __init__(self, folder: RunFolder, record: Record, clock: RunClock) -> None:
        self.record = self._published = record
        self._folder, self._clock = folder, clock
        self._watchers: list[asyncio.StreamWriter] = []
        self._added: set[Incident] = set()

    def update(self, **changes: Any) -> None:
        if any(getattr(self.record, name) != value for name, value in changes.items()):
            self.record = dataclasses.replace(self.record, **changes)

    def begin_attempt(self, number: int, members: tuple[str, ...]) -> None:
        attempts = (*self.record.attempts, Attempt(number, members, self._clock.now()))
        self.update(attempts=attempts[-_MAX_ATTEMPTS:])

    def is_open(self, attempt: int) -> bool:
        """Whether that attempt has begun here, and not yet ended."""
        return any(last.number == attempt and not last.ended for last in self.record.attempts[-1:])

    def update_attempt(self, **changes: Any) -> None:
        *earlier, last = self.record.attempts
        self.update(attempts=(*earlier, dataclasses.replace(last, **changes)))

    def add(self, incident: Incident) -> None:
        """Record `incident`. Where the record would outgrow its room, the oldest tracebacks go; the log has them."""
        # A peer repeats its incident in every heartbeat, also after the copy here has been shortened or dropped.
        if (key := dataclasses.replace(incident, detail="")) in self._added:
            return
        self._added.add(key)
        kept, room = [], _DETAIL_ROOM
        for item in reversed((*self.record.incidents, incident)[-_MAX_INCIDENTS:]):
            room -= len(item.detail)
            kept.append(item if room > 0 or item.attempt == incident.attempt else dataclasses.replace(item, detail=""))
        self.update(incidents=tuple(reversed(kept)))

    def notify(self, notice: Notice) -> None:
        """Show `notice`, in place of any earlier one with its id."""
        if notice not in self.record.notices:
            self.retract(notice.id)
            self.update(notices=(*self.record.notices, notice))

    def retract(self, notice_id: str) -> None:
        self.update(notices=tuple(notice for notice in self.record.notices if notice.id != notice_id))

    def watch(self, watcher: asyncio.StreamWriter) -> None:
        self._watchers.append(watcher)
        watcher.write(codec.dumps(self._published) + b"\n")

    def publish(self, last: bool = False) -> None:
        before = self._published
        if self.record is before and not last:
            return
        self._published = self.record = record = dataclasses.replace(self.record, updated=self._clock.now())
        # A vote or a stop must be on disk before a peer hears of it.
        durable = (record.attempt, record.outcome) != (before.attempt, before.outcome)
        # With the disk failing, watchers and peers still learn the state.
        with contextlib.suppress(OSError):
            if last:
                self._folder.seal(record)
            else:
                self._folder.write(record, durable)
        line = codec.dumps(record) + b"\n"
        for watcher in self._watchers:
            if watcher.transport.get_write_buffer_size() > _MAX_UNSENT:
                watcher.transport.abort()
            elif not watcher.is_closing():
                watcher.write(line)
        self._watchers = [watcher for watcher in self._watchers if not watcher.is_closing()]
