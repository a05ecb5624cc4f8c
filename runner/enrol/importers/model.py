"""What an imported file says, and the values that several formats spell alike."""

import re
from dataclasses import dataclass, field
from typing import Any

from ...config.load import MAX_NODES
from ...errors import UsageError
from ..naming import is_this_machine

MAX_PROCESSES = 128
DEFAULT_PORT = 29500


@dataclass
class ImportedMachine:
    """One machine of the input. `host` is None where the input does not name it. `settings` are a node's keys.

    A machine known only `as_master` has a training address for its host, which need not be how ssh knows it.
    """

    host: str | None
    settings: dict[str, Any] = field(default_factory=dict)
    as_master: bool = False


@dataclass
class Imported:
    """What an input gives: `machines` in rank order, a job's keys, and `notes` on what was dropped or changed.

    With `can_spread`, the input is for one machine or leaves their number open, so --hosts may name more.
    """

    machines: list[ImportedMachine] = field(default_factory=list)
    job: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    can_spread: bool = False

    def drop(self, what: str, why: str) -> None:
        self.note(f"Dropped {what}: {why}.")

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)


def number(text: str, what: str, least: int, most: int) -> int:
    """`text` as a whole number within bounds. `what` names the value and its place in the error."""
    if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise UsageError(f"{what} is `{text[:40]}`.", f"It must be a whole number from {least} to {most}.")
    return int(text)


def machine_count(text: str, what: str) -> int:
    return number(text, what, 1, MAX_NODES)


def is_loopback(host: str) -> bool:
    return is_this_machine(host) or host in ("::1", "0.0.0.0", "::") or bool(re.fullmatch(r"127(\.\d+){3}", host))


def gpu_list(text: str) -> list[int | str] | None:
    """CUDA_VISIBLE_DEVICES as the key `gpus`; None where that cannot say it."""
    words = [word.strip() for word in text.split(",") if word.strip() not in ("", "-1")]
    if not all(re.fullmatch(r"[0-9]{1,4}|GPU-[0-9a-f-]{36}", word) for word in words):
        return None
    return list(dict.fromkeys(int(word) if word.isdecimal() else word for word in words))


def take_port(imported: Imported, text: str, what: str) -> None:
    if (port := number(text, what, 0, 65535)) >= 1024 and port != DEFAULT_PORT:
        imported.job["port"] = port
    else:
        imported.drop(f"port {port}", f"rankdeck takes the first free one from {DEFAULT_PORT}")
