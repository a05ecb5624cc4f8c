"""Keeps one node connected and its snapshot fresh."""

import asyncio
import collections
import contextlib
import dataclasses
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..agent.base.clock import in_time
from ..agent.machine import pythons, sampler
from ..agent.model.readings import Python
from ..agent.model.record import Record
from ..agent.runs import watch
from ..config import Node
from ..errors import RankdeckError
from ..tasks import gather_or_cancel
from .agent import Agent
from .bootstrap import start_agent
from .link import Link, NodeDown
from .snapshot import Down, NodeState

PING_INTERVAL = 5.0
ANSWER_TIMEOUT = 60.0
FIRST_RETRY, LAST_RETRY = 1.0, 15.0
LOGIN_RETRY = 60.0
"""sshd penalises a source that fails logins in quick succession."""


@dataclasses.dataclass(frozen=True)
class SessionSettings:
    """Everything in the config that a session depends on. When it changes, the session is replaced."""

    node: Node
    project: str
    workdir: str


def _as_node_down(error: Exception) -> NodeDown:
    if isinstance(error, NodeDown):
        return error
    if isinstance(error, RankdeckError):
        return NodeDown("lost", error.message, error.fix)
    if isinstance(error, OSError):
        return NodeDown("lost", f"This machine could not keep up the connection: {error}.")
    return NodeDown("lost", f"Connecting failed with {error!r}.", "This is a bug in rankdeck; please report it.")


class Session:
    def __init__(
        self,
        settings: SessionSettings,
        connect: Callable[[Node], Awaitable[Link]],
        changed: Callable[[], None],
        history: int | None,
        admit: Callable[[Agent], Awaitable[None]],
    ) -> None:
        self.settings = settings
        self.state = NodeState(settings.node.name)
        self.records: dict[str, Record] = {}
        """The project's records on this node's machine, by their folder's name."""
        self.link: Link | None = None
        self._agent: Agent | None = None
        self._python: asyncio.Task[Python] | None = None
        self._connect, self._changed, self._history = connect, changed, history
        self._admit = admit
        self._wake = asyncio.Event()
        self._arrived: set[str] = set()
        self._task = asyncio.create_task(self._stay_connected())

    @property
    def agent(self) -> Agent:
        if self._agent and self.state.online:
            return self._agent
        down = self.state.down or Down("time-out", "It is still connecting.", "")
        raise NodeDown(down.reason, f"{self.state.name} is unreachable: {down.message}", down.fix)

    async def python(self, refresh: bool = False) -> Python:
        settings = self.settings
        # No answer is kept, as `setup` or pip in another terminal may have changed it.
        if refresh or self._python is None or self._python.done():
            search = self.agent.call(pythons.training_python, settings.node.python, settings.workdir, settings.project)
            self._python = asyncio.create_task(search)
            # Where every waiter was cancelled, the failure has no one else to receive it.
            self._python.add_done_callback(lambda task: task.cancelled() or task.exception())
        python = await asyncio.shield(self._python)
        if python != self.state.python:
            self._update(python=python)
        return python

    def retry(self) -> None:
        self._wake.set()

    async def close(self) -> None:
        # Again and again, as a library may drop a cancellation, like `asyncio.wait_for`.
        while self._task.cancel():
            await asyncio.wait([self._task], timeout=1)

    def _update(self, **changes: Any) -> None:
        self.state = dataclasses.replace(self.state, **changes)
        self._changed()

    async def _stay_connected(self) -> None:
        delay = FIRST_RETRY
        while True:
            began = time.monotonic()
            try:
                await self._serve()
            except Exception as error:
                failure = _as_node_down(error)
                if self.state.online and time.monotonic() - began > LAST_RETRY:
                    delay = FIRST_RETRY
                wait = LOGIN_RETRY if failure.reason in ("login", "host key") else delay * random.uniform(0.8, 1.2)
                down = Down(failure.reason, failure.message, failure.fix, time.monotonic() + wait)
                self._update(online=False, down=down, ping=None)
                self._wake.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await in_time(self._wake.wait(), wait)
                delay = min(delay * 2, LAST_RETRY)

    async def _serve(self) -> None:
        self.link = link = await self._connect(self.settings.node)
        with contextlib.closing(link), contextlib.closing(await start_agent(link, self.settings.node)) as agent:
            self._agent, self._python, self._arrived = agent, None, set()
            try:
                await gather_or_cancel([self._sample(agent), self._watch_runs(agent), self._ping(agent)])
            except Exception as error:
                # So that calls in flight fail with the reason.
                agent.close(_as_node_down(error))
                raise

    def _arrive(self, part: str, **changes: Any) -> None:
        """Note that `part` has been received. A node is online once its first sample and its runs are both known."""
        self._arrived.add(part)
        if len(self._arrived) == 2:
            changes.update(online=True, down=None)
        self._update(**changes)

    async def _sample(self, agent: Agent) -> None:
        self._update(machine=await agent.call(sampler.machine, self.settings.workdir))
        async for sample in agent.stream(sampler.samples, self.settings.workdir):
            self._arrive("sample", sample=sample, sampled_at=time.monotonic())
        raise NodeDown("lost", "The agent stopped sending samples.")

    async def _watch_runs(self, agent: Agent) -> None:
        await self._admit(agent)
        known: dict[str, Record] = {}
        # A run that ended while the connection was down must be reported, however short the history.
        followed = tuple({record.run for record in self.records.values()})
        async for news in agent.stream(watch.records, self.settings.project, self._history, followed):
            known.update((record.folder, record) for record in news.records)
            for folder in news.removed:
                known.pop(folder, None)
            if news.complete:
                self.records = dict(known)
                self._arrive("runs")
        raise NodeDown("lost", "The agent stopped reporting runs.")

    async def _ping(self, agent: Agent) -> None:
        # The quickest of a few, since a busy moment on either side says nothing about the network.
        recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=4)
        while True:
            sent = time.monotonic()
            try:
                remote_time = await in_time(agent.call(sampler.clock), ANSWER_TIMEOUT)
            except asyncio.TimeoutError:
                raise NodeDown("time-out", f"The agent has not answered for {ANSWER_TIMEOUT:.0f} s.") from None
            round_trip = time.monotonic() - sent
            recent.append((round_trip, remote_time - (time.time() - round_trip / 2)))
            ping, offset = min(recent)
            self._update(ping=ping, clock_offset=offset)
            await asyncio.sleep(PING_INTERVAL if len(recent) > 1 else 0.5)
