"""Tensors in the safetensors layout, with a checksum. Written here because simple_cnn needs torch alone."""

import hashlib
import json
import math
import mmap
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from .group import RankGroup, as_tensor

CHUNK = 2**24
_LONGEST_HEADER = 10**8
_BLANK = "0" * 64
# The checksum comes first, so it has a fixed place. It covers every byte after it.
_OPENING = b'{"__metadata__":{"sha256":"'
_CHECKSUM_AT = 8 + len(_OPENING)

Contents = tuple[dict[str, list[int]], Iterator[bytearray]]
"""The shapes of some tensors by name, and their bytes in fp32."""


class Damaged(Exception):
    """The file is not what was written."""


def chunks(tensor: torch.Tensor) -> Iterator[bytearray]:
    """A tensor's bytes in pieces, so that a large model is never held twice."""
    if tensor.numel():
        for part in tensor.detach().reshape(-1).view(torch.uint8).split(CHUNK):
            data = bytearray(len(part))
            as_tensor(data).copy_(part)
            yield data


def digest(*tensors: torch.Tensor) -> str:
    checksum = hashlib.sha256()
    for tensor in tensors:
        for data in chunks(tensor):
            checksum.update(data)
    return checksum.hexdigest()[:16]


def contents(tensors: Mapping[str, torch.Tensor]) -> Contents:
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    return shapes, (data for tensor in tensors.values() for data in chunks(tensor.float()))


def contents_of_all_ranks(tensors: Mapping[str, torch.Tensor], group: RankGroup) -> Contents:
    """Every rank's tensors. The bytes arrive as they are read, so every rank must read them to the end."""
    shapes, own = contents(tensors)
    everyones = group.gather(shapes)

    def arriving() -> Iterator[bytearray]:
        for rank, theirs in enumerate(everyones):
            for size in (4 * math.prod(shape) for shape in theirs.values()):
                for start in range(0, size, CHUNK):
                    data = next(own) if rank == group.rank else bytearray(min(CHUNK, size - start))
                    group.broadcast(data, rank)
                    yield data

    return {name: shape for theirs in everyones for name, shape in theirs.items()}, arriving()


def write(file: BinaryIO, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    write_contents(file, contents(tensors), metadata)


def write_contents(file: BinaryIO, tensors: Contents, metadata: Mapping[str, str]) -> None:
    header: dict[str, Any] = {"__metadata__": {"sha256": _BLANK, **metadata}}
    (shapes, pieces), offset = tensors, 0
    for name, shape in shapes.items():
        end = offset + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    checksum = hashlib.sha256(text[len(_OPENING) + len(_BLANK) :])
    for data in pieces:
        checksum.update(data)
        file.write(data)
    file.seek(_CHECKSUM_AT)
    file.write(checksum.hexdigest().encode())


def _header(file: BinaryIO) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    text = file.read(min(length, _LONGEST_HEADER))
    try:
        header: dict[str, Any] = json.loads(text)
        if len(text) == length and isinstance(header["__metadata__"], dict):
            return header
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise Damaged("its header is unreadable")


def read_metadata(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        metadata: dict[str, str] = _header(file)["__metadata__"]
    return metadata


def verify(path: Path) -> None:
    with path.open("rb") as file:
        header = _header(file)
        expected, data_size = header.pop("__metadata__").get("sha256"), path.stat().st_size - file.tell()
        file.seek(_CHECKSUM_AT + len(_BLANK))
        checksum = hashlib.sha256()
        while data := file.read(CHUNK):
            checksum.update(data)
    if checksum.hexdigest() != expected:
        raise Damaged("its checksum does not match")
    # The header's length lies before the checksum. A wrong one may still give valid JSON, and shift every tensor.
    if data_size != max((entry["data_offsets"][1] for entry in header.values()), default=0):
        raise Damaged("its header has the wrong length")


def read_into(path: Path, tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """Fill the tensors that a verified file holds under the same name and shape. Returns the other names."""
    with path.open("rb") as file:
        header = _header(file)
        start = file.tell()
        absent = {name for name, each in tensors.items() if header.get(name, {}).get("shape") != [*each.shape]}
        for name, tensor in tensors.items():
            if name not in absent and tensor.numel():
                file.seek(start + header[name]["data_offsets"][0])
                file.readinto(data := bytearray(4 * tensor.numel()))
                tensor.copy_(as_tensor(data).view(torch.float32).view(tensor.shape))
    return absent


def mapped(path: Path) -> dict[str, torch.Tensor]:
    """The file's tensors, read from disk as they are used. They must not be written to."""
    with path.open("rb") as file:
        header = _header(file)
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[file.tell() :]
    del header["__metadata__"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return {
            name: torch.frombuffer(data[slice(*entry["data_offsets"])], dtype=torch.float32).view(entry["shape"])
            for name, entry in header.items()
        }
