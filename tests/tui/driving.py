"""Opens the screen under Textual's Pilot, and reads it as a user would."""

import asyncio
import contextlib
import time

from textual import events, keys

from rankdeck.tui.app import RankdeckApp


class Screen:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app
        self.bells = 0
        self.app.bell = self._ring

    def _ring(self):
        self.bells += 1

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips)

    @property
    def notices(self):
        return "\n".join(f"{notice.title}: {notice.message}" for notice in self.app._notifications)

    def row(self, word):
        return next((line for line in self.text.splitlines() if word in line), "")

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def type(self, text):
        """All at once, as a paste or a quick typist sends it."""
        for character in text:
            name = {"\n": "enter", " ": "space"}.get(character) or keys._character_to_key(character)
            self.app.post_message(events.Key(name, None if name == "enter" else character))
        await self.pilot.pause()

    async def until(self, condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"still waiting, at:\n{self.text}\n{self.notices}"
            assert self.app.is_running, f"the screen has ended: {self.app._exception!r}"
            await asyncio.sleep(0.03)

    async def shows(self, *texts, timeout=60):
        await self.until(lambda: all(text in self.text for text in texts), timeout)

    async def lacks(self, text):
        await self.until(lambda: text not in self.text)

    async def tells(self, text):
        await self.until(lambda: text in self.notices)


@contextlib.asynccontextmanager
async def opened(config=None, cluster=None, size=(100, 30), **options):
    app = RankdeckApp(config or cluster.config, cluster=cluster, **options)
    async with app.run_test(size=size) as pilot:
        yield Screen(pilot)
