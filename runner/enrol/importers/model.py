"""What an imported file says, before it has names."""

from dataclasses import dataclass, field
from typing import Any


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
