"""The relay: the process that carries one node's part of a tunnel. Arguments: the descriptors of its two listeners.

It reads its settings from standard input, and ends when that does. It writes `RelayNews` to standard output.
"""

import contextlib
import hmac
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..base import codec
from ..base.environment import raise_file_limit
from ..model.tunnel_plan import TunnelPlan
from . import key_lines, streams
from .client import LaneClient
from .lanes import LANES, Greeting, entry_token
from .local import LocalService
from .router import Router

_GREETING_SECONDS = 30.0
_LINGER_SECONDS = 3.0


@dataclass(frozen=True)
class RelaySettings:
    plan: TunnelPlan
    node: str
    run_key: str
    patience: float


@dataclass(frozen=True)
class RelayNews:
    """`problems` says why logins to each peer fail at present. `broken` is a peer whose link has just broken."""

    problems: dict[str, str]
    broken: str | None


def main() -> None:
    entry, local = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    settings = codec.loads(RelaySettings, sys.stdin.buffer.readline())
    raise_file_limit()
    plan, node = settings.plan, settings.node
    reporter = _Reporter()
    router = Router(plan, node, settings.patience, reporter.broken)
    for link in (link for link in plan.links if link.client == node):
        for lane in LANES:
            neighbour, report = router.neighbours[link.server], partial(reporter.problem, link.server, lane)
            streams.in_thread(LaneClient(neighbour, link, plan.node(link.server), settings.run_key, lane, report).run)
    streams.in_thread(_accept_all, entry, partial(_admit, router, entry_token(settings.run_key)))
    streams.in_thread(_accept_all, local, LocalService(plan, node, router).serve)
    sys.stdin.buffer.read()
    _leave(router, plan.node(node).public_key)


def _accept_all(listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    while True:
        try:
            streams.in_thread(serve, listener.accept()[0])
        except (OSError, RuntimeError):
            # Out of descriptors or threads, for now.
            time.sleep(0.1)


def _admit(router: Router, token: str, caller: socket.socket) -> None:
    """Hand a connection that sshd passed on to the neighbour that it comes from."""
    caller.settimeout(_GREETING_SECONDS)
    greeting = streams.receive(streams.without_delay(caller), Greeting)
    if hmac.compare_digest(greeting.token.encode(errors="replace"), token.encode()):
        caller.settimeout(None)
        router.neighbours[greeting.node].accept(greeting, caller)
    else:
        caller.close()


def _leave(router: Router, public_key: str) -> None:
    """Tell the neighbours that the keeper has ended, and stay a moment to pass on the other keepers' last words."""
    for neighbour in router.neighbours.values():
        neighbour.say_goodbye()
    key_lines.revoke(public_key)
    deadline = time.monotonic() + _LINGER_SECONDS
    while True:
        time.sleep(0.1)
        if not streams.any_joined() or time.monotonic() > deadline:
            break
    # This process leads a group of its own, which holds every ssh.
    os.killpg(os.getpid(), signal.SIGKILL)


class _Reporter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_lane: dict[tuple[str, int], str] = {}

    def problem(self, peer: str, lane: int, words: str) -> None:
        with self._lock:
            if self._by_lane.get((peer, lane), "") != words:
                self._by_lane[peer, lane] = words
                self._send(None)

    def broken(self, peer: str) -> None:
        with self._lock:
            self._send(peer)

    def _send(self, broken: str | None) -> None:
        problems = {peer: words for (peer, _), words in self._by_lane.items() if words}
        with contextlib.suppress(BrokenPipeError):
            os.write(1, codec.dumps(RelayNews(problems, broken)) + b"\n")
