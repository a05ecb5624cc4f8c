"""Signed heartbeats between a run's keepers. Each dials every other, as ranks do."""

import asyncio
import contextlib
import hmac
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .. import codec
from ..record import Incident
from ..spec import NodeSpec
from .consensus import PeerState
from .processes import background
from .stalls import Pulse

MAX_HEARTBEAT = 1 << 20
_SIGNATURE = 32
_MAX_STRANGERS = 32
_DIAL_TIMEOUT = 1.5
_REDIAL = 0.25
_UNACKNOWLEDGED_MS = 3000


@dataclass(frozen=True)
class Heartbeat:
    """`incident` is the sender's first in its attempt. `daemons` are mpirun's commands for other nodes."""

    sequence: int
    time: float
    state: PeerState
    pulses: tuple[Pulse, ...] = ()
    incident: Incident | None = None
    daemons: dict[str, str] = field(default_factory=dict)


class Signer:
    """Signs heartbeats, and lets through only those that are signed for this run and new."""

    def __init__(self, key: str, peers: Iterable[str]) -> None:
        self._key = key.encode()
        self._latest = dict.fromkeys(peers, 0)

    def sign(self, heartbeat: Heartbeat) -> bytes:
        body = codec.dumps(heartbeat)
        return hmac.digest(self._key, body, "sha256") + body

    def open(self, message: bytes) -> Heartbeat | None:
        signature, body = message[:_SIGNATURE], message[_SIGNATURE:]
        if not hmac.compare_digest(signature, hmac.digest(self._key, body, "sha256")):
            return None
        heartbeat = codec.loads(Heartbeat, body)
        if heartbeat.sequence <= self._latest.get(heartbeat.state.node, heartbeat.sequence):
            return None
        self._latest[heartbeat.state.node] = heartbeat.sequence
        return heartbeat


class Peers:
    def __init__(self, seal: Signer, heard: Callable[[Heartbeat], None], refused: Callable[[str], None]) -> None:
        self._signer, self._heard, self._refused = seal, heard, refused
        self._outgoing: dict[str, asyncio.StreamWriter] = {}
        self._incoming: dict[str, asyncio.StreamWriter] = {}
        self._strangers: list[asyncio.StreamWriter] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._frame = b""

    async def listen(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_server(self._receive, sock=listener)

    def dial(self, nodes: Iterable[NodeSpec]) -> None:
        self._tasks = self._tasks or [background(self._stay_connected(node)) for node in nodes]

    def send(self, heartbeat: Heartbeat) -> None:
        message = self._signer.sign(heartbeat)
        self._frame = len(message).to_bytes(4, "big") + message
        for writer in self._outgoing.values():
            # The next heartbeat says it all again, so none is queued behind a blocked one.
            if not writer.is_closing() and not writer.transport.get_write_buffer_size():
                writer.write(self._frame)

    async def _stay_connected(self, node: NodeSpec) -> None:
        while True:
            try:
                dialling = asyncio.open_connection(node.address, node.keeper_port)
                reader, writer = await asyncio.wait_for(dialling, _DIAL_TIMEOUT)
            except ConnectionRefusedError:
                # Its last words may still be on their way over the other connection.
                await asyncio.sleep(_REDIAL)
                self._refused(node.name)
                continue
            except (OSError, asyncio.TimeoutError):
                await asyncio.sleep(_REDIAL)
                continue
            self._outgoing[node.name] = writer
            with contextlib.closing(writer), contextlib.suppress(OSError):
                # TCP backs off for minutes; a new connection notices a mended link at once.
                connection = writer.get_extra_info("socket")
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
                writer.write(self._frame)
                await reader.read(1)
            del self._outgoing[node.name]
            await asyncio.sleep(0.02)

    async def _receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._strangers.append(writer)
        if len(self._strangers) > _MAX_STRANGERS + len(self._tasks):
            self._strangers.pop(0).close()
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, codec.Malformed):
            while (size := int.from_bytes(await reader.readexactly(4), "big")) <= MAX_HEARTBEAT:
                if not (heartbeat := self._signer.open(await reader.readexactly(size))):
                    break
                if writer in self._strangers:
                    self._strangers.remove(writer)
                    if replaced := self._incoming.get(heartbeat.state.node):
                        replaced.close()
                    self._incoming[heartbeat.state.node] = writer
                self._heard(heartbeat)
        if writer in self._strangers:
            self._strangers.remove(writer)
