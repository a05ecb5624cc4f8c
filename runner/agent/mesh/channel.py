"""A connection between two keepers on which every message is signed with the run's key."""

import asyncio
import hashlib
import hmac
import secrets
import socket

from ..base import codec

MAX_MESSAGE = 32 << 20
_NONCE, _SIGNATURE = 16, 32
_SEND_BUFFER = 256 << 10
"""Bounds what a copy can queue on a slow link, ahead of the heartbeats."""


class Channel:
    """Both sides add a nonce to the key and number their messages, so none can be replayed, dropped or moved."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._keys = b"", b""
        self._sent = self._received = 0

    async def greet(self, key: str, dialled: bool) -> None:
        """Raises OSError unless the other side has the same key."""
        self._writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._writer.write(own := secrets.token_bytes(_NONCE))
        theirs = await self._read(_NONCE)
        nonces = own + theirs if dialled else theirs + own
        calling, answering = (hmac.digest(key.encode(), side + nonces, "sha256") for side in (b"call", b"answer"))
        self._keys = (calling, answering) if dialled else (answering, calling)
        await self.send(b"")
        await self.receive(limit=0)

    async def send(self, message: bytes) -> None:
        self._sent += 1
        self._writer.write(len(message).to_bytes(4, "big") + _sign(self._keys[0], self._sent, message))
        self._writer.write(message)
        await self._writer.drain()

    async def receive(self, limit: int = MAX_MESSAGE) -> bytes:
        header = await self._read(4 + _SIGNATURE)
        self._received += 1
        if (size := int.from_bytes(header[:4], "big")) <= limit:
            message = await self._read(size)
            if hmac.compare_digest(header[4:], _sign(self._keys[1], self._received, message)):
                return message
        raise ConnectionError("a message was not signed with the run's key")

    async def tell(self, value: object) -> None:
        await self.send(codec.dumps(value))

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except EOFError:
            raise ConnectionError("the connection was closed") from None

    def close(self) -> None:
        self._writer.close()


def _sign(key: bytes, number: int, message: bytes) -> bytes:
    # Fast also on processors without instructions for SHA-256.
    signature = hashlib.blake2b(number.to_bytes(8, "big"), key=key, digest_size=_SIGNATURE)
    signature.update(message)
    return signature.digest()
