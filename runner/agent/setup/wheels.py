"""Receives the wheels of an offline setup. They are kept, so that each is sent once."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from ..base.wire import Refusal
from .builds import builds_folder


@dataclass(frozen=True)
class Wheel:
    """A wheel to send. `fingerprint` changes with the content."""

    name: str
    size: int
    fingerprint: str


def wheels_folder(project: str) -> Path:
    return builds_folder(project) / "wheels"


def _stored(project: str, wheel: Wheel) -> Path:
    """Where a wheel is received. Installers see it through a link in the folder above, made once it is whole."""
    return wheels_folder(project) / "content" / Path(wheel.fingerprint).name


def expect(project: str, wheels: list[Wheel]) -> list[int]:
    """Forget all other wheels. Returns how many bytes of each are here already."""
    content = wheels_folder(project) / "content"
    content.mkdir(parents=True, exist_ok=True)
    wanted = [_stored(project, wheel) for wheel in wheels]
    for path in {*content.iterdir(), *content.parent.glob("*.whl")} - set(wanted):
        path.unlink()
    held = [path.stat().st_size if path.exists() else 0 for path in wanted]
    missing = sum(wheel.size for wheel in wheels) - sum(held)
    if missing > (free := shutil.disk_usage(content).free):
        raise Refusal(f"The wheels need {missing >> 20} MiB, and {content} has {free >> 20} MiB.", "Free some space.")
    return held


def receive(project: str, wheel: Wheel, offset: int, data: bytes) -> None:
    path = _stored(project, wheel)
    try:
        path.touch()
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data)
    except OSError as error:
        raise Refusal(f"Cannot store {wheel.name}: {error.strerror}.", "Free some space.") from None


def offer(project: str, wheels: list[Wheel]) -> str:
    """The folder to install from."""
    for wheel in wheels:
        link = wheels_folder(project) / Path(wheel.name).name
        link.unlink(missing_ok=True)
        link.hardlink_to(_stored(project, wheel))
    return str(wheels_folder(project))
