"""Picks up an edited cluster.toml. A broken one changes nothing."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from ..runner.config import FILE_NAME, Config, load_config
from ..runner.errors import RankdeckError
from ..runner.findings import Finding

if TYPE_CHECKING:
    from .app import RankdeckApp

INTERVAL = 0.5


class ConfigWatch:
    def __init__(self, app: "RankdeckApp") -> None:
        self._app, self._deck = app, app.deck
        self._read = self._stamp()

    @property
    def path(self) -> Path:
        """Where the file is, or would be."""
        config = self._deck.cluster.config
        return config.path or config.root / FILE_NAME

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    async def run(self) -> None:
        while True:
            before = self._stamp()
            await asyncio.sleep(INTERVAL)
            # Editors save in several steps, so the file must have come to rest.
            if self._read != before == self._stamp():
                self._read = before
                await self._reload()

    async def _reload(self) -> None:
        try:
            config = load_config(self.path)
        except RankdeckError as error:
            summary = f"{self.path.name} has a mistake; its last good version stays in use"
            self._deck.config_problem = Finding("config-invalid", "error", None, summary, error.message, error.fix)
            self._app.tell(f"{self.path.name} was not loaded", f"{error.message} {error.fix}", "error")
            self._app.bell()
            return
        if self._deck.config_problem or config != self._deck.cluster.config:
            await self.adopt(config)
            self._app.tell(f"{self.path.name} was reloaded")

    async def adopt(self, config: Config) -> None:
        self._deck.config_problem = None
        self._deck.left_out &= config.nodes.keys()
        self._app.use_keys(config)
        await self._deck.cluster.reload(config)
