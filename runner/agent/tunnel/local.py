"""How this node's ranks and keeper get a connection from its relay.

A caller names the peer's address and port. The relay connects to it first, and only then answers with a port on this
machine that stands for it. So a refusal stays a refusal: NCCL retries those, but not a connection that is accepted
and then closed. rank/tunnel.c speaks the same protocol.
"""

import contextlib
import os
import socket
import struct
import threading

from ..base.wire import Refusal
from ..model.tunnel_plan import TunnelPlan
from ..network import dial
from . import streams
from .lanes import BULK
from .router import Router

REQUEST = struct.Struct("!4sHH")
"""The peer's address, its port, and the lane."""
REPLY = struct.Struct("!H")
"""The port to connect to, at the peer's address; 0 if the peer refused. There is no reply if it cannot be reached."""
_CREDENTIALS = struct.Struct("iII")
_CALLER_SECONDS = 3.0


def socket_name(address: str) -> str:
    """The name of the relay's Unix socket. It is abstract, so that a container on the host's network sees it."""
    return f"\0rankdeck-{address}"


def measure(own: str, target: dial.DialTarget, warm_up: float, seconds: float) -> tuple[float, float]:
    """Like `dial.measure`, through the relay at the tunnel address `own`."""
    with socket.socket(socket.AF_UNIX) as relay:
        relay.settimeout(30)
        relay.connect(socket_name(own))
        relay.sendall(REQUEST.pack(socket.inet_aton(target.ip), target.port, BULK))
        if not (reply := relay.recv(REPLY.size)):
            raise Refusal("The tunnel did not come up.")
    return dial.measure(dial.DialTarget(target.ip, REPLY.unpack(reply)[0], target.token), warm_up, seconds, source=own)


class LocalService:
    def __init__(self, plan: TunnelPlan, node: str, router: Router) -> None:
        self._own, self._router = plan.node(node), router
        self._peers = {peer.address: (peer, threading.Lock()) for peer in plan.nodes}

    def serve(self, caller: socket.socket) -> None:
        with caller:
            credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] not in (os.getuid(), 0):
                return
            packed, port, lane = REQUEST.unpack(streams.read_exactly(caller, REQUEST.size))
            if (address := socket.inet_ntoa(packed)) not in self._peers:
                return
            peer, turn = self._peers[address]
            if peer.machine == self._own.machine:
                caller.sendall(REPLY.pack(port))
                return
            try:
                remote = self._router.connect(peer.name, port, lane)
            except ConnectionRefusedError:
                caller.sendall(REPLY.pack(0))
                return
            with remote:
                with turn, _stand_in(address, port) as listener:
                    caller.sendall(REPLY.pack(listener.getsockname()[1]))
                    listener.settimeout(_CALLER_SECONDS)
                    local = listener.accept()[0]
                caller.close()
                with local:
                    streams.join(local, remote)


def _stand_in(address: str, port: int) -> socket.socket:
    """A listener on the peer's own port if that is free here, so that `ss` and torch's messages show the real one."""
    with contextlib.suppress(OSError):
        return socket.create_server((address, port))
    return socket.create_server((address, 0))
