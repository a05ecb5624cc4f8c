"""Reserves a rendezvous port, so that probes and other runs keep off it until torchrun has bound it."""

import contextlib
import socket

FIRST_PORT = 29500
_PORTS_TRIED = 200


def listen(port: int, backlog: int = 128, address: str = "") -> socket.socket:
    """Listen for TCP on `address`. Without one, listen on every IPv4 and IPv6 address, as torch's store does."""
    if address:
        return socket.create_server((address, port), backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=backlog)
    return socket.create_server(("", port), backlog=backlog)


class Reservation:
    """Holds a port for one run. Raises OSError where it is taken."""

    def __init__(self, port: int, address: str = "") -> None:
        self.port = port
        # An abstract socket is a lock that has the same scope as a port, and that dies with its holder.
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self._claim.bind(f"\0rankdeck-port-{port}")
            self.listener = listen(port, address=address)
        except OSError:
            self._claim.close()
            raise

    def hand_over(self) -> None:
        """Let torchrun bind the port, which stays claimed."""
        self.listener.close()

    def release(self) -> None:
        self.listener.close()
        self._claim.close()


def reserve(port: int | None, address: str = "") -> Reservation | None:
    """Reserve `port`, or the first free one from 29500. None where it is taken."""
    for candidate in [port] if port else range(FIRST_PORT, FIRST_PORT + _PORTS_TRIED):
        with contextlib.suppress(OSError):
            return Reservation(candidate, address)
    return None
