"""A node that this one has a link with: its two lanes, and whether its keeper still lives."""

import socket
import threading
import time
from collections.abc import Callable

from .lanes import BULK, URGENT, Greeting, Lane

_URGENT_SILENCE = 5.0


class Neighbour:
    """`patience` is for how many seconds a cut may last before the connections that it holds up are ended.
    `broken` is called when the bulk lane ends without warning, as when its ssh is killed.

    `has_left` means that the peer's keeper is known to have ended, which a lane that is down does not show. A new
    keeper may yet take its place.
    """

    def __init__(self, patience: float, serve: Callable[[socket.socket], None], broken: Callable[[], None]) -> None:
        self._patience, self._serve, self._broken = patience, serve, broken
        self._lanes: dict[int, Lane] = {}
        self._last_heard = time.monotonic()
        self.has_left = False
        self.lane_began = threading.Event()

    def lane(self, number: int) -> Lane | None:
        """That lane, if it is up. The urgent one is the first to notice a cut, and speaks for both."""
        up = all(each in self._lanes and self._lanes[each].is_up for each in (number, URGENT))
        return self._lanes[number] if up else None

    def say_goodbye(self) -> None:
        for lane in list(self._lanes.values()):
            lane.say_goodbye()

    def accept(self, greeting: Greeting, connection: socket.socket) -> None:
        """On the server: take a connection that this neighbour opened."""
        if greeting.purpose == "control":
            with connection:
                self.run(greeting.lane, Lane(connection))
        elif not (lane := self._lanes.get(greeting.lane)):
            connection.close()
        elif greeting.purpose == "for server":
            lane.deliver(connection)
        else:
            self._serve(lane.carry(connection))

    def run(self, number: int, lane: Lane) -> None:
        """Put `lane` in the place of the one before, and return when it has ended."""

        def is_lost(silence: float) -> bool:
            if number == URGENT:
                self._last_heard = time.monotonic() - silence
                return silence > _URGENT_SILENCE
            # Once a cut is mended, TCP may wait as long again before it resends.
            limit = self._patience + _URGENT_SILENCE
            return silence > 2 * limit or min(silence, time.monotonic() - self._last_heard) > limit

        def left() -> None:
            self.has_left = True

        if replaced := self._lanes.get(number):
            replaced.drop()
        self._lanes[number], self.has_left = lane, False
        self.lane_began.set()
        if lane.run(is_lost, self._serve, left) and number == BULK and not self.has_left:
            self._broken()
