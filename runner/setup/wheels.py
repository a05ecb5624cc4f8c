"""What the operator's machine sends for a setup: a folder of wheels, and pip."""

import functools
import hashlib
import importlib.metadata
import io
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from ..agent.setup import wheels as receiver
from ..agent.setup.wheels import Wheel
from ..doctor.torch_builds import TorchBuild
from ..errors import RankdeckError, UsageError
from ..nodes.agent import Agent

CHUNK = 4 << 20


@dataclass(frozen=True)
class Wheelhouse:
    """A folder of wheels. `pythons` are the minor versions of Python 3 that they are for; empty where any will do."""

    folder: Path
    wheels: tuple[Wheel, ...]
    torch: tuple[TorchBuild, ...]
    pythons: frozenset[int]


def read_wheelhouse(folder: Path) -> Wheelhouse:
    fix = "Fill it on a machine like the nodes: pip download -r requirements.txt -d DIR"
    if not (paths := sorted(folder.glob("*.whl"))):
        raise UsageError(f"{folder} {'holds no wheels' if folder.is_dir() else 'is not a folder'}.", fix)
    wheels, torch, pythons = [], [], set()
    for path in paths:
        try:
            name, version, _, tags = parse_wheel_filename(path.name)
            with zipfile.ZipFile(path) as archive:
                # The checksums in its index stand for the content, and take no time to read.
                index = [(entry.filename, entry.CRC, entry.header_offset) for entry in archive.infolist()]
            fingerprint = hashlib.sha256(ascii((path.name, index)).encode()).hexdigest()[:32]
            wheels.append(Wheel(path.name, path.stat().st_size, fingerprint))
        except (InvalidWheelFilename, zipfile.BadZipFile, OSError) as error:
            raise UsageError(f"{path} is not a usable wheel: {error}.", "Remove it or download it again.") from None
        pythons |= {int(abi[1]) for tag in tags if (abi := re.fullmatch(r"cp3(\d+)", tag.abi))}
        if name == "torch":
            torch.append(TorchBuild.of(version))
    return Wheelhouse(folder.resolve(), tuple(wheels), tuple(dict.fromkeys(torch)), frozenset(pythons))


async def send(agent: Agent, project: str, house: Wheelhouse, progress: Callable[[float], None]) -> str:
    """Send what the node lacks, going on where an earlier copy stopped. Returns the folder there."""
    wheels = list(house.wheels)
    held = await agent.call(receiver.expect, project, wheels)
    done, total = sum(held), sum(wheel.size for wheel in wheels)
    for wheel, start in zip(wheels, held, strict=False):
        try:
            with (house.folder / wheel.name).open("rb") as file:
                for offset in range(max(start, 0), wheel.size, CHUNK):
                    file.seek(offset)
                    data = file.read(CHUNK)
                    await agent.call(receiver.receive, project, wheel, offset, data)
                    done += len(data)
                    progress(done / total)
        except OSError as error:
            raise RankdeckError(f"Cannot read {house.folder / wheel.name}: {error.strerror}.") from None
    return await agent.call(receiver.offer, project, wheels)


@functools.cache
def pip_archive() -> bytes:
    """This machine's pip, which is pure Python, to unpack into a node's site-packages."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for file in importlib.metadata.files("pip") or ():
            if file.parts[0] != ".." and file.suffix != ".pyc":
                archive.write(file.locate(), str(file))
    return buffer.getvalue()
