"""Starts again the keepers and the queue that a reboot has ended, on a node with `on_boot`.

cron runs this. So does the first operator who connects, for a machine where cron did not.
"""

import contextlib
import dataclasses
import time

from ..base import codec, places
from ..base.files import locked, write_whole
from ..base.wire import Refusal
from ..keeper import client, on_boot
from ..queue import client as queue


def main() -> None:
    # The queue comes last, or it would take a run without a keeper for ended.
    notes = sorted(on_boot.folder().glob("*.json"), key=lambda path: path.stem == on_boot.QUEUE)
    for path in notes:
        with contextlib.suppress(FileNotFoundError), locked(on_boot.folder() / "start.lock"):
            try:
                note = codec.loads(on_boot.Note, path.read_bytes())
                if note.boot != places.boot_identity():
                    write_whole(path, codec.dumps(dataclasses.replace(note, boot=places.boot_identity())))
                    _start(note)
            except (OSError, Refusal, codec.Malformed):
                on_boot.discharge(path.stem)


def _start(note: on_boot.Note) -> None:
    if note.invitation:
        client.revive(note.invitation, note.node, {}, time.time() + note.clock_offset)
    else:
        queue.start()
