"""The queue's files. Each node of each peer group has a folder, with the group, its tickets and its ledger."""

import contextlib
import shutil
import time
from pathlib import Path
from typing import Any

from ..base import codec, places
from ..base.files import write_whole


def folder() -> Path:
    return places.machine_folder() / "queue"


def project_folder(project: str) -> Path:
    return folder() / "projects" / project


def member_folder(project: str, group: str, node: str) -> Path:
    return project_folder(project) / f"{group}.{node}"


def read(path: Path, kind: Any) -> Any:
    return codec.decode(kind, codec.parse(path.read_bytes()))


def write(path: Path, value: object) -> None:
    """Replace the file in one step, so that it outlasts a loss of power."""
    places.make_private(path.parent)
    write_whole(path, codec.dumps(value), durable=True, mode=0o600)


def remove(member: Path) -> None:
    # The tickets go first: without their ledger they would start again.
    (member / "tickets.json").unlink(missing_ok=True)
    shutil.rmtree(member, ignore_errors=True)
    if not any(member.parent.glob("*")):
        shutil.rmtree(member.parent, ignore_errors=True)


def first_number() -> int:
    """A number above all that an earlier queue on this machine has used, even if the clock went back."""
    path, epoch = folder() / "epoch.json", int(time.time())
    with contextlib.suppress(OSError, codec.Malformed):
        epoch = max(epoch, read(path, int) + 1)
    # On a full disk the queue must still be able to say so.
    with contextlib.suppress(OSError):
        write(path, epoch)
    return epoch << 30
