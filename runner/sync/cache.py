"""What the operator remembers of a project between syncs. Losing it only costs time."""

import contextlib
import hashlib
import json
from pathlib import Path

from ..agent.base.files import write_whole

FORMAT = 1
_SLICE = 2000


def _fingerprint(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


class Cache:
    """Strings by key. Saving keeps only what was put in `used` since loading, so it does not grow for ever."""

    def __init__(self, *identity: object) -> None:
        import platformdirs

        self._path = Path(platformdirs.user_cache_dir("rankdeck"), "sync", f"{_fingerprint(identity)}.jsonl")
        self.stored: dict[str, str] = {}
        self.used: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, TypeError), self._path.open("rb") as file:
            if json.loads(file.readline()) == {"format": FORMAT}:
                for line in file:
                    self.stored.update(json.loads(line))

    def save(self) -> None:
        if self.used == self.stored:
            return
        # In slices, since no other thread runs during one call of the JSON codec.
        items = list(self.used.items())
        slices = (dict(items[start : start + _SLICE]) for start in range(0, len(items), _SLICE))
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(str(self._path), "\n".join(map(json.dumps, ({"format": FORMAT}, *slices))).encode())
