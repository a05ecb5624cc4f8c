"""Opens a connection to a port of another node, over as many links as it takes, and serves such requests."""

import contextlib
import errno
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from ..model.tunnel_plan import TunnelPlan, routes_from
from . import streams
from .lanes import BULK
from .neighbour import Neighbour
from .streams import listeners

_BULK_PATIENCE = 10.0
"""Seconds that a rank's connection waits for a login. Gloo does not wait before it tries again."""


@dataclass(frozen=True)
class Request:
    """`route` is the nodes still to be passed. It is empty on the node that has the port."""

    origin: str
    route: tuple[str, ...]
    port: int
    lane: int


@dataclass(frozen=True)
class Answer:
    """`link` has the ends of the one that is down."""

    outcome: Literal["open", "refused", "down"]
    link: tuple[str, ...] = ()


class _LinkDown(OSError):
    def __init__(self, *ends: str) -> None:
        self.ends = ends


class Router:
    """For `patience` and `broken`, see `Neighbour`."""

    def __init__(self, plan: TunnelPlan, node: str, patience: float, broken: Callable[[str], None]) -> None:
        self._plan, self._node = plan, plan.node(node)
        peers = (end for link in plan.links if node in link.ends for end in link.ends - {node})
        self.neighbours = {peer: Neighbour(patience, self._serve, partial(broken, peer)) for peer in peers}

    def connect(self, target: str, port: int, lane: int) -> socket.socket:
        """Connect to `port` on `node`.

        Raises ConnectionRefusedError only if nothing listens there, and another OSError if there is no route.
        """
        deadline = time.monotonic() + (_BULK_PATIENCE if lane == BULK else 0)
        down: set[frozenset[str]] = set()
        while True:
            if route := routes_from(self._node.name, self._plan.links, down).get(target):
                try:
                    return self._open(Request(self._node.name, route, port, lane))
                except _LinkDown as error:
                    down.add(frozenset(error.ends))
            elif time.monotonic() < deadline:
                time.sleep(0.1)
                down.clear()
            else:
                raise OSError(errno.EHOSTUNREACH, f"the tunnel to {target} is down")

    def _open(self, request: Request) -> socket.socket:
        if not request.route:
            return self._open_here(request)
        peer, *rest = request.route
        neighbour, answer = self.neighbours[peer], Answer("down", (self._node.name, peer))
        if neighbour.has_left and not rest:
            raise ConnectionRefusedError
        if lane := neighbour.lane(request.lane):
            with contextlib.suppress(OSError), contextlib.ExitStack() as unless_open:
                connection = unless_open.enter_context(lane.open())
                streams.send(connection, replace(request, route=tuple(rest)))
                if (answer := streams.receive(connection, Answer)).outcome == "open":
                    unless_open.pop_all()
                    return connection
        raise ConnectionRefusedError if answer.outcome == "refused" else _LinkDown(*answer.link)

    def _open_here(self, request: Request) -> socket.socket:
        # A server on every address would answer at the run's address too, but is no part of the run.
        if (self._node.address, request.port) not in listeners():
            raise ConnectionRefusedError
        source = (self._plan.node(request.origin).address, 0)
        return socket.create_connection((self._node.address, request.port), source_address=source)

    def _serve(self, caller: socket.socket) -> None:
        with caller:
            request = streams.receive(caller, Request)
            try:
                onward = self._open(request)
            except ConnectionRefusedError:
                streams.send(caller, Answer("refused"))
            except _LinkDown as error:
                streams.send(caller, Answer("down", error.ends))
            else:
                with onward:
                    streams.send(caller, Answer("open"))
                    streams.join(caller, onward)
