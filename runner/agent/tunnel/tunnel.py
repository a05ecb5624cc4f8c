"""One node's end of a tunnel, as its keeper or its agent holds it."""

import asyncio
import collections
import contextlib
import errno
import os
import signal
import socket
import subprocess
import threading
import time

from ..base import codec
from ..base.daemons import module_command
from ..base.wire import Refusal
from ..model.tunnel_plan import TunnelPlan
from . import key_lines
from .lanes import BULK, URGENT
from .local import REPLY, REQUEST, socket_name
from .relay import RelayNews, RelaySettings

_RENEWAL_SECONDS = 3600.0


class Tunnel:
    """Lets the peers in, and keeps a relay running until `close`. Listeners of the run bind `address`.

    `patience` is how many seconds a cut may last without ending the connections across it. `problems` says, for
    each peer that this node cannot log in to at present, why not.
    """

    def __init__(self, plan: TunnelPlan, node: str, run_key: str, patience: float = 60) -> None:
        self._settings, self._own = RelaySettings(plan, node, run_key, patience), plan.node(node)
        self.address = self._own.address
        self.problems: dict[str, str] = {}
        self._broken: collections.deque[str] = collections.deque(maxlen=1024)
        self._relay: subprocess.Popen[bytes] | None = None
        self._listeners: list[socket.socket] = []
        self._closed, self._lock = threading.Event(), threading.Lock()

    def start(self) -> None:
        """Raises Refusal. The peers need not have started: logins are repeated until they work."""
        plan, own = self._settings.plan, self._own
        try:
            # Held here, so that a relay which has to be replaced does not look like a keeper that has ended.
            self._listeners.append(socket.create_server((own.entry, own.port), backlog=1024))
            self._listeners.append(socket.socket(socket.AF_UNIX))
            self._listeners[1].bind(socket_name(own.address))
            self._listeners[1].listen(1024)
        except OSError as error:
            self.close()
            raise Refusal(f"The tunnel's port {own.port} cannot be used: {error.strerror}.", "Try again.") from None
        if own in plan.servers:
            try:
                key_lines.allow(own)
            except Refusal:
                self.close()
                raise
            threading.Thread(target=self._keep_key, daemon=True).start()
        self._start_relay()
        threading.Thread(target=self._watch_relay, daemon=True).start()

    def close(self) -> None:
        """Returns at once. The relay stays for up to three seconds, to deliver what is on its way."""
        with self._lock:
            self._closed.set()
            key_lines.revoke(self._own.public_key)
            if self._relay and self._relay.stdin:
                self._relay.stdin.close()
            for listener in self._listeners:
                listener.close()

    def broken_links(self) -> list[str]:
        """The peers whose link has broken since the last call, ending the connections on it."""
        return [self._broken.popleft() for _ in range(len(self._broken))]

    def owns(self, pid: int) -> bool:
        """Whether that process is the relay or one of its ssh, which must outlive the end of an attempt."""
        with self._lock, contextlib.suppress(OSError):
            return self._relay is not None and os.getsid(pid) == self._relay.pid
        return False

    async def open_connection(
        self, node: str, port: int, urgent: bool = False
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Connect to a listener of the run on `node`. An `urgent` connection shares no login with bulk data.

        ConnectionRefusedError means that the node's keeper has ended, or has no such listener. A tunnel that is down
        raises another OSError.
        """
        address = self._settings.plan.node(node).address
        try:
            replies, requests = await asyncio.open_unix_connection(socket_name(self.address))
            with contextlib.closing(requests):
                requests.write(REQUEST.pack(socket.inet_aton(address), port, URGENT if urgent else BULK))
                (stand_in,) = REPLY.unpack(await replies.readexactly(REPLY.size))
            if stand_in:
                return await asyncio.open_connection(address, stand_in, local_addr=(self.address, 0))
        except (OSError, EOFError) as error:
            # On this machine there is no relay in between, so a refusal is the peer's own.
            is_neighbour = self._settings.plan.node(node).machine == self._own.machine
            if not (is_neighbour and isinstance(error, ConnectionRefusedError)):
                raise OSError(errno.EHOSTUNREACH, f"the tunnel to {node} is down") from None
        raise ConnectionRefusedError(errno.ECONNREFUSED, f"{node} refused the connection")

    def _start_relay(self) -> None:
        descriptors = [listener.fileno() for listener in self._listeners]
        self._relay = relay = subprocess.Popen(
            module_command("tunnel.relay", *descriptors),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=descriptors,
            cwd="/",
            start_new_session=True,
        )
        assert relay.stdin
        with contextlib.suppress(BrokenPipeError):
            relay.stdin.write(codec.dumps(self._settings) + b"\n")

    def _watch_relay(self) -> None:
        """Take in the relay's reports, and replace a relay that dies."""
        while relay := self._relay:
            assert relay.stdin and relay.stdout
            with relay.stdout:
                for line in relay.stdout:
                    news = codec.loads(RelayNews, line)
                    self.problems = news.problems
                    if news.broken:
                        self._broken.append(news.broken)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(relay.pid, signal.SIGKILL)
            relay.wait()
            self._closed.wait(0.5)
            with self._lock:
                relay.stdin.close()
                if self._closed.is_set():
                    return
                self.problems = {}
                self._start_relay()

    def _keep_key(self) -> None:
        """Renew the key's line before it expires, and put it back if one of the user's tools removes it."""
        # By the wall clock, which goes on while the machine sleeps.
        renewed = time.time()
        while not self._closed.wait(2):
            with self._lock, contextlib.suppress(OSError, Refusal):
                is_due = abs(time.time() - renewed) > _RENEWAL_SECONDS or key_lines.was_removed(self._own.public_key)
                if is_due and not self._closed.is_set():
                    key_lines.allow(self._own)
                    renewed = time.time()
