"""Asking the user: one question at a time, each one once, and never against a time-out."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from ..link import Prompter

T = TypeVar("T")
TRIES = 3


def one_line(text: str) -> str:
    """Text from a server or a proxy, on one line and without terminal escapes."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


class Questions:
    """Keeps every answer in memory under its topic. None stands for a refusal."""

    def __init__(self, prompter: Prompter | None) -> None:
        self._prompter = prompter
        self._turn = asyncio.Lock()
        self._answers: dict[Hashable, asyncio.Future[Any]] = {}

    @property
    def can_ask(self) -> bool:
        return self._prompter is not None

    def ask(self, topic: Hashable, dialogue: Callable[[Prompter], Awaitable[T]]) -> Awaitable[T | None]:
        """The answer for `topic`, asking if there is none.

        The question stays open if a connection that waits for it is lost.
        """
        if topic not in self._answers:
            self._answers[topic] = asyncio.ensure_future(self._in_turn(dialogue))
        return asyncio.shield(self._answers[topic])

    async def _in_turn(self, dialogue: Callable[[Prompter], Awaitable[T]]) -> T | None:
        async with self._turn:
            return await dialogue(self._prompter) if self._prompter else None

    async def all_answered(self) -> None:
        """Wait for the questions that are open now."""
        async with self._turn:
            pass

    def forget(self, topic: Hashable) -> None:
        if topic in self._answers and self._answers[topic].done():
            del self._answers[topic]

    def refuse(self, topic: Hashable) -> None:
        """Stop asking, as if the user had declined."""
        self.forget(topic)
        refusal = asyncio.get_running_loop().create_future()
        refusal.set_result(None)
        self._answers.setdefault(topic, refusal)

    def forget_refusals(self) -> None:
        for topic, answer in list(self._answers.items()):
            if answer.done() and (answer.cancelled() or answer.exception() or not answer.result()):
                del self._answers[topic]

    def close(self) -> None:
        for answer in self._answers.values():
            answer.cancel()
        self._answers.clear()


class Deadline:
    """A time limit that stands still while the user is being asked, and starts afresh after that."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds
        self.is_waiting_for_user = False

    async def excusing(self, answer: Awaitable[T]) -> T:
        self.is_waiting_for_user = True
        result = await answer
        # Not reached when the connection is lost meanwhile; the flag then tells why it was.
        self.is_waiting_for_user = False
        self._end = time.monotonic() + self._seconds
        return result

    async def enforce(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                left = self._seconds if self.is_waiting_for_user else self._end - time.monotonic()
                if left <= 0:
                    raise TimeoutError
                await asyncio.wait([task], timeout=left)
            return task.result()
        finally:
            task.cancel()
