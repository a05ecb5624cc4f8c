"""The calling end of a probe.

Verdicts rest on what the two kernels did: the handshake, and the acknowledgement of full-size packets. A peer
that is too busy to answer in time is therefore never taken for a blocked one.
"""

import contextlib
import errno
import fcntl
import os
import select
import selectors
import socket
import struct
import termios
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ..base.wire import Refusal
from .facts import require_ip

Outcome = Literal["open", "refused", "filtered", "no route", "wrong host"]
MOST_SOCKETS = 64
PATIENCE = 2.5
"""Seconds for each stage: enough to resend a lost SYN, and to outwait the limit of one ICMP reject a second."""
_MIN_RTT = struct.Struct("148xI")  # tcpi_min_rtt in struct tcp_info
_LINE, _ECHOES = 4096, 3
_REJECTS = (errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTUNREACH, errno.EACCES, errno.EPERM)


@dataclass(frozen=True)
class DialTarget:
    """A listener to call, and the `token` that it should greet with. With `large`, full-size packets are sent too."""

    ip: str
    port: int
    token: str
    large: bool = False


@dataclass(frozen=True)
class Probe:
    """`origin` is the address that the call came from. `neighbour` is False where ARP got no answer."""

    outcome: Outcome
    port: int
    detail: str = ""
    origin: str | None = None
    rtt: float | None = None
    large: bool | None = None
    neighbour: bool | None = None

    def __post_init__(self) -> None:
        if self.origin is not None:
            require_ip(self.origin)


def _new_socket(ip: str) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    # Closing with a reset leaves no TIME_WAIT entry, and no unsent data to be retried for minutes.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return connection


def _unacknowledged(connection: socket.socket) -> int:
    return int(struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))[0])


class _Call:
    """One probe. It moves from `connecting` over `greeting` to `sending`, and has a `result` when it is over."""

    def __init__(self, target: DialTarget, patience: float) -> None:
        self.target, self._patience = target, patience
        self.result: Probe | None = None
        self._origin: str | None = None
        self._greeting = b""
        self._enter("connecting")
        self.socket = _new_socket(target.ip)
        self.socket.setblocking(False)
        code = self.socket.connect_ex((target.ip, target.port))
        if code in (0, errno.EINPROGRESS):
            self._origin = self.socket.getsockname()[0].partition("%")[0]
        else:
            self._end("refused" if code == errno.ECONNREFUSED else "no route", os.strerror(code))

    def _enter(self, stage: str) -> None:
        self._stage, self.deadline = stage, time.monotonic() + self._patience

    def _end(self, outcome: Outcome, detail: str = "", large: bool | None = None) -> None:
        rtt = None
        if outcome == "open":
            with contextlib.suppress(OSError, AttributeError, struct.error):
                info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
                rtt = _MIN_RTT.unpack(info)[0] / 1e6
        self.result = Probe(outcome, self.target.port, detail, self._origin, rtt, large)

    def advance(self) -> None:
        if self._stage == "connecting":
            if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._end("refused" if code in _REJECTS else "no route", os.strerror(code))
            else:
                self._enter("greeting")
            return
        try:
            self._hear(self.socket.recv(256))
        except BlockingIOError:
            pass
        except OSError as error:
            self._end("refused", f"{error.strerror} after connecting")

    def _hear(self, data: bytes) -> None:
        if self._stage == "sending":
            return self._end("open", large=True if data else None)
        self._greeting += data
        token = self.target.token.encode()
        if not data or not token.startswith(self._greeting):
            self._end("wrong host", "something else answered")
        elif self._greeting == token and not self.target.large:
            self._end("open")
        elif self._greeting == token:
            segment = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
            self.socket.send(bytes(min(2 * segment, 18_000) - 1) + b"\n")
            self._enter("sending")
        return None

    def expire(self) -> None:
        if self._stage == "connecting":
            self._end("filtered", f"no answer in {self._patience:g} s")
        elif self._stage == "greeting":
            self._end("open", "connected, but the node was too busy to greet")
        else:
            self._end("open", large=not _unacknowledged(self.socket))


def dial(targets: list[DialTarget], patience: float = PATIENCE) -> Iterator[list[Probe] | None]:
    """Yields one list, with a probe for each target. It is a stream so that it can be cancelled."""
    results: dict[int, Probe] = {}
    waiting, calls = list(enumerate(targets))[::-1], dict[int, _Call]()
    with selectors.DefaultSelector() as selector:
        try:
            while waiting or calls:
                while waiting and len(calls) < MOST_SOCKETS:
                    index, target = waiting.pop()
                    try:
                        call = calls[index] = _Call(target, patience)
                    except OSError as error:
                        if error.errno != errno.EAFNOSUPPORT:
                            raise
                        results[index] = Probe("no route", target.port, "IPv6 is switched off")
                    else:
                        selector.register(call.socket, selectors.EVENT_WRITE, call)
                # Read first: only what was due before this look at the sockets may expire after it.
                now = time.monotonic()
                due = min((now if call.result else call.deadline for call in calls.values()), default=now)
                for key, _ in selector.select(min(0.1, max(0, due - now))):
                    if not key.data.result:
                        key.data.advance()
                        selector.modify(key.fileobj, selectors.EVENT_READ, key.data)
                for index, call in list(calls.items()):
                    if not call.result and call.deadline <= now:
                        call.expire()
                    if call.result:
                        results[index] = call.result
                        selector.unregister(call.socket)
                        calls.pop(index).socket.close()
                yield None
        finally:
            for call in calls.values():
                call.socket.close()
    yield _with_neighbours(targets, [results[index] for index in range(len(targets))])


def parse_neighbours(table: str) -> dict[str, bool]:
    """Whether each address in /proc/net/arp has answered."""
    answered: dict[str, bool] = {}
    for words in map(str.split, table.splitlines()[1:]):
        if len(words) > 2:
            answered[words[0]] = answered.get(words[0], False) or words[2] != "0x0"
    return answered


def _with_neighbours(targets: list[DialTarget], probes: list[Probe]) -> list[Probe]:
    """Add to each probe whether its target answers ARP, which tells a firewall from an absent host."""
    neighbours = {}
    if any(probe.outcome != "open" for probe in probes):
        with contextlib.suppress(OSError):
            neighbours = parse_neighbours(Path("/proc/net/arp").read_text())
    return [
        replace(probe, outcome="no route", detail="no answer to ARP", neighbour=False)
        if probe.outcome in ("filtered", "refused") and neighbours.get(target.ip) is False
        else replace(probe, neighbour=neighbours.get(target.ip))
        for target, probe in zip(targets, probes, strict=True)
    ]


def measure(
    target: DialTarget, warm_up: float, seconds: float, enough: int | None = None, source: str = ""
) -> tuple[float, float]:
    """The round trip to the target in seconds, and the bytes a second that reach it from the address `source`.

    It sends for `seconds`, or until `enough` bytes have arrived. The listener confirms each line that it has read,
    so what only lies in a buffer on the way, such as a tunnel's, does not count.
    """
    # Random, since some tunnels compress.
    block = b"".join(os.urandom(_LINE - 1).replace(b"\n", b" ") + b"\n" for _ in range(64))
    with _new_socket(target.ip) as connection:
        connection.settimeout(10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if source:
            connection.bind((source, 0))
        connection.connect((target.ip, target.port))
        if connection.recv(len(target.token), socket.MSG_WAITALL) != target.token.encode():
            raise Refusal(f"Something other than the node answered at {target.ip}.")
        ready, unsent = select.poll(), memoryview(b"")
        ready.register(connection, select.POLLIN | select.POLLOUT)

        def lines_confirmed() -> int:
            if not (answers := connection.recv(1 << 16)):
                raise Refusal(f"The connection to {target.ip} ended.")
            return len(answers)

        def echo() -> float:
            started = time.monotonic()
            connection.sendall(b"\n")
            lines_confirmed()
            return time.monotonic() - started

        def send_for(span: float) -> float:
            nonlocal unsent
            started, arrived = time.monotonic(), 0
            while True:
                for _, events in ready.poll(5):
                    if events & select.POLLOUT:
                        unsent = unsent or memoryview(block)
                        unsent = unsent[connection.send(unsent) :]
                    if events & ~select.POLLOUT:
                        arrived += _LINE * lines_confirmed()
                elapsed = time.monotonic() - started
                if elapsed >= span or (enough and arrived >= enough):
                    return arrived / elapsed

        round_trip = min(echo() for _ in range(_ECHOES))
        send_for(warm_up)
        return round_trip, send_for(seconds)
