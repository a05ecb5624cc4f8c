"""What an imported file says, and the values that several formats spell alike."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...config.load import MAX_NODES
from ...config.target import parse_target
from ...errors import UsageError
from ..write import is_this_machine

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


def like(machines: Sequence[ImportedMachine]) -> ImportedMachine:
    """A machine of which the input says nothing. It is taken to be like `machines`, where those agree.

    Paths are copied only from a line that names no host, as that line is meant for any machine.
    """
    first = machines[0].settings
    is_for_any = all(machine.as_master or machine.host in (None, "local") for machine in machines)
    keys = [key for key in first if key in ("nproc", "gpus", "env") or (is_for_any and key != "address")]
    agreed = [key for key in keys if all(machine.settings.get(key) == first[key] for machine in machines)]
    return ImportedMachine(None, {key: first[key] for key in agreed})


@dataclass
class Imported:
    """What an input gives: `machines` in rank order, a job's keys, and what the user must be told about it."""

    machines: list[ImportedMachine] = field(default_factory=list)
    job: dict[str, Any] = field(default_factory=dict)
    is_count_open: bool = False
    """Whether the input leaves the number of machines to a shell."""
    remarks: list[str] = field(default_factory=list)
    dropped: dict[str, list[str]] = field(default_factory=dict)
    """What is lost, under the reason."""
    needless: list[str] = field(default_factory=list)
    """What is left out because rankdeck does it anyway."""

    def note(self, line: str) -> None:
        self.remarks.append(line)

    def drop(self, what: str, why: str) -> None:
        self.dropped.setdefault(why, []).append(what)

    @property
    def notes(self) -> list[str]:
        """The lines to print: first what the user may have to act on, and last one line for all that is needless."""
        losses = [f"Dropped {_listed(whats)}: {why}." for why, whats in self.dropped.items()]
        needless = [f"Not needed with rankdeck: {_listed(self.needless)}."] if self.needless else []
        return [*dict.fromkeys(self.remarks), *losses, *needless]


def _listed(words: list[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def number(text: str, what: str, least: int, most: int) -> int:
    """`text` as a whole number within bounds. `what` names the value and its place in the error."""
    if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise UsageError(f"{what} is `{text[:40]}`.", f"It must be a whole number from {least} to {most}.")
    return int(text)


def machine_count(text: str, what: str) -> int:
    return number(text, what, 1, MAX_NODES)


def bare_host(host: str | None) -> str | None:
    """`host` without its user and port. Text that is no host stays as it is."""
    try:
        return parse_target(host or "").host
    except ValueError:
        return host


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
        imported.needless.append(f"port {port}")
