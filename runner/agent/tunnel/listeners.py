"""Which TCP ports are listened on, and at which address."""

import contextlib
import ipaddress
import struct
from collections.abc import Iterator

_LISTEN = "0A"


def listeners() -> Iterator[tuple[str, int]]:
    """Each listening socket's address and port. Unlike psutil, this reads no connection and no process."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), open(table) as lines:
            next(lines)
            for line in lines:
                _, local, _, state, _ = line.split(maxsplit=4)
                # The kernel lists the listeners first.
                if state != _LISTEN:
                    break
                digits, port = local.split(":")
                words = struct.iter_unpack("=I", bytes.fromhex(digits))
                ip = ipaddress.ip_address(b"".join(word.to_bytes(4, "big") for (word,) in words))
                yield str(getattr(ip, "ipv4_mapped", None) or ip), int(port, 16)
