"""The frames that operator and agent exchange: JSON, followed by the raw bytes that it refers to."""

import itertools
import struct
from dataclasses import dataclass
from typing import Any, Literal

from . import codec

HEADER = struct.Struct("!III")
MAX_FRAME = 64 << 20
STREAM_WINDOW = 8
"""How many items of a stream may be on their way before the operator asks for more."""

Kind = Literal["call", "more", "cancel", "item", "result", "refusal"]


class Refusal(Exception):
    """Raised on a node for a failure that the user can act on; the operator shows it as it is."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix


@dataclass(frozen=True)
class Frame:
    kind: Kind
    id: int
    body: Any
    blobs: list[bytes]


def pack(kind: Kind, request: int, body: object = None) -> bytes:
    blobs: list[bytes] = []
    encoded = codec.dumps(body, blobs)
    lengths = [len(blob) for blob in blobs]
    envelope = codec.dumps((kind, request, lengths))
    if len(envelope) + len(encoded) + sum(lengths) > MAX_FRAME:
        raise Refusal("A message is larger than the limit of 64 MiB.")
    return b"".join([HEADER.pack(len(envelope), len(encoded), sum(lengths)), envelope, encoded, *blobs])


def payload_size(header: bytes) -> int:
    size: int = sum(HEADER.unpack(header))
    if size > MAX_FRAME:
        raise codec.Malformed("a message is larger than the limit of 64 MiB")
    return size


def unpack(header: bytes, payload: bytes) -> Frame:
    envelope_size, body_size, _ = HEADER.unpack(header)
    kind, request, lengths = codec.decode(tuple[Kind, int, list[int]], codec.parse(payload[:envelope_size]))
    start = envelope_size + body_size
    if min(lengths, default=0) < 0 or start + sum(lengths) != len(payload):
        raise codec.Malformed("the attachments do not add up")
    edges = itertools.accumulate(lengths, initial=start)
    blobs = [payload[begin:end] for begin, end in itertools.pairwise(edges)]
    return Frame(kind, request, codec.parse(payload[envelope_size:start]), blobs)
