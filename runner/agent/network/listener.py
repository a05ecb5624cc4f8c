"""The listening end of a probe.

It greets each caller with a token, which tells this node from another machine at the same address. It
discards what it is sent, and answers each newline with a newline.
"""

import contextlib
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ..base import ports
from ..base.wire import Refusal
from .facts import ListeningPort, NetworkFacts, listening_ports, network_facts

MOST_CALLERS = 192
_OTHER_PROBE_SECONDS = 8.0
_PORTS_TRIED = 32


@dataclass(frozen=True)
class Listening:
    """The ports that a node has opened for a probe.

    `rendezvous` is None if that port was not asked for or is taken. `holder` is the process that has taken it.
    """

    facts: NetworkFacts
    ephemeral: tuple[int, int]
    rendezvous: int | None = None
    holder: ListeningPort | None = None


_open: dict[str, tuple[socket.socket, threading.Event]] = {}


def listen(token: str, rendezvous: bool, port: int | None) -> Iterator[Listening | None]:
    """Listen on two ephemeral ports and, with `rendezvous`, on the one that a launch would take."""
    with contextlib.ExitStack() as stack:
        closed = threading.Event()
        stack.callback(closed.set)
        stack.callback(_open.pop, token, None)
        waker, woken = map(stack.enter_context, socket.socketpair())
        _open[token] = waker, closed
        facts = network_facts(with_listening=False)
        # Guides open only a part of the range, which a single port of the kernel's choice would often hit.
        inside = range(facts.ephemeral[0], facts.ephemeral[1] + 1, 2) if facts.ephemeral else range(0)
        servers = [stack.enter_context(_listen_on_one_of(end[:_PORTS_TRIED])) for end in (inside[::-1], inside)]
        high, low = (server.getsockname()[1] for server in servers)
        reservation = _reserve(port) if rendezvous else None
        if reservation:
            stack.enter_context(_mark(reservation.port) or contextlib.nullcontext())
            stack.callback(reservation.release)
            servers.append(reservation.listener)
        holder = _holder(port) if rendezvous and port and not reservation else None
        held = reservation.port if reservation else None
        yield Listening(facts, (high, low), held, holder)
        yield from _serve(servers, woken, token.encode())


def listen_at(address: str, token: str) -> Iterator[int | None]:
    """Listen at a tunnel's `address` alone, and yield the port."""
    waker, woken = socket.socketpair()
    with waker, woken, ports.listen(0, address=address) as server:
        yield server.getsockname()[1]
        yield from _serve([server], woken, token.encode())


def confirm(token: str) -> None:
    if token not in _open:
        raise Refusal("Its listener ended before the test was over.")


def release(token: str) -> None:
    """End the `listen` that has `token`, and wait until its ports are free again."""
    if entry := _open.get(token):
        with contextlib.suppress(OSError):
            entry[0].send(b"\n")
        entry[1].wait(10)


def _listen_on_one_of(choices: range) -> socket.socket:
    """Listen on the first free port of `choices`, or else on any.

    Linux gives servers the ports of the other parity, so a rank is not about to get one of `choices`.
    """
    for port in choices:
        with contextlib.suppress(OSError):
            return ports.listen(port, MOST_CALLERS)
    return ports.listen(0, MOST_CALLERS)


def _mark(port: int) -> socket.socket | None:
    """Show other operators that a probe, and not a job, holds `port`. None if another probe shows that already."""
    mark = socket.socket(socket.AF_UNIX)
    try:
        mark.bind(f"\0rankdeck-probe-{port}")
    except OSError:
        mark.close()
        return None
    return mark


def _reserve(port: int | None) -> ports.Reservation | None:
    deadline, unmarked = time.monotonic() + _OTHER_PROBE_SECONDS, 0
    # The other probe marks the port just after taking it, so one look is not enough.
    while not (reservation := ports.reserve(port)) and port and unmarked < 2 and time.monotonic() < deadline:
        time.sleep(0.02)
        if mark := _mark(port):
            mark.close()
            unmarked += 1
    return reservation


def _holder(port: int) -> ListeningPort:
    return next((entry for entry in listening_ports() if entry.port == port), ListeningPort("", port))


def _serve(servers: list[socket.socket], woken: socket.socket, token: bytes) -> Iterator[None]:
    buffer = bytearray(1 << 18)
    callers: dict[socket.socket, None] = {}

    def hang_up(caller: socket.socket) -> None:
        selector.unregister(caller)
        del callers[caller]
        caller.close()

    with selectors.DefaultSelector() as selector:
        for server in (*servers, woken):
            server.setblocking(False)
            selector.register(server, selectors.EVENT_READ, server)
        try:
            while True:
                ready = [key.data for key, _ in selector.select(0.25)]
                if woken in ready:
                    return
                for caller in ready:
                    if caller in callers and not _drain(caller, buffer):
                        hang_up(caller)
                for server in servers:
                    if server in ready and (caller := _greet(server, token)):
                        if len(callers) >= MOST_CALLERS:
                            hang_up(next(iter(callers)))
                        callers[caller] = None
                        selector.register(caller, selectors.EVENT_READ, caller)
                yield None
        finally:
            for caller in list(callers):
                hang_up(caller)


def _greet(server: socket.socket, token: bytes) -> socket.socket | None:
    try:
        caller = server.accept()[0]
    except OSError:
        return None
    caller.setblocking(False)
    with contextlib.suppress(OSError):
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        caller.send(token)
    return caller


def _drain(caller: socket.socket, buffer: bytearray) -> bool:
    """Read what the caller has sent, and confirm each line. Returns False once the caller has gone."""
    try:
        count = caller.recv_into(buffer)
        if lines := buffer.count(b"\n", 0, count):
            caller.send(b"\n" * lines)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return count > 0


def spare_port() -> Iterator[int | None]:
    """Yield a free port and keep it reserved. The kernel gives it to nobody, but a server may still bind it."""
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("", 0))
        yield placeholder.getsockname()[1]
        while True:
            time.sleep(0.25)
            yield None
