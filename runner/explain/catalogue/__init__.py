"""Every id that a finding can have, with what it means and how to fix it.

To add ids, put another TOML file in this folder: a `topic`, then one table for each id, whose keys are the
fields of `Cause`. Files with the same topic share a section of the troubleshooting page.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

WAYS_MET = {
    "doctor": "`doctor` finds it.",
    "partly": "`doctor` warns of the plain cases; for the rest, use `explain`.",
    "launch": "rankdeck's launch prevents it.",
    "log": "Only a log shows it: use `explain`.",
    "run": "A run reports it.",
    "screen": "The screen shows it.",
}


@dataclass(frozen=True)
class Cause:
    """One entry of the catalogue."""

    id: str
    topic: str
    title: str
    what: str
    """What happens, and why."""
    fix: str
    """The fix in general terms. A finding that knows the cluster's own values gives a better one."""
    met: str
    """How rankdeck meets it: a key of `WAYS_MET`."""
    tell: str = ""
    """How to tell it from other causes of the same message."""
    signs: tuple[str, ...] = ()
    """Log phrases that decide for this cause. Case and spaces are ignored; `*` is any text, `#` a number."""
    quotes: bool = False
    """Whether a finding's summary ends with the log's own line, as that names the package, flag or path."""


def read_causes(folder: Path) -> dict[str, Cause]:
    """The entries of all topic files in a folder, by id."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    causes: dict[str, Cause] = {}
    for path in sorted(folder.glob("*.toml")):
        entries = tomllib.loads(path.read_text(encoding="utf-8"))
        topic = entries.pop("topic")
        for name, entry in entries.items():
            if name in causes:
                raise ValueError(f"{path.name}: {name} is already in the catalogue")
            signs, quotes = tuple(entry.pop("signs", ())), entry.pop("quotes", False)
            prose = {key: " ".join(text.split()) for key, text in entry.items()}
            causes[name] = Cause(id=name, topic=topic, signs=signs, quotes=quotes, **prose)
    return causes


class _Catalogue(Mapping[str, Cause]):
    """Reads the files on first use, so that importing costs a command nothing."""

    @cached_property
    def _causes(self) -> dict[str, Cause]:
        return read_causes(Path(__file__).parent)

    def __getitem__(self, name: str) -> Cause:
        return self._causes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._causes)

    def __len__(self) -> int:
        return len(self._causes)


CAUSES: Mapping[str, Cause] = _Catalogue()
