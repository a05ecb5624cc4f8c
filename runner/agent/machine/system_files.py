"""Reads system files and asks system programs, any of which a node may lack."""

import contextlib
import subprocess
from pathlib import Path


def text(path: Path | str) -> str:
    """The file's text, stripped. Empty where it cannot be read."""
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read(1 << 20).strip()
    return ""


def lines(path: Path | str) -> list[str]:
    return [line.strip() for line in text(path).splitlines()]


def number(path: Path | str) -> int | None:
    content = text(path)
    return int(content) if content.isdecimal() else None


def output(*argv: str, timeout: float = 3) -> str | None:
    """What a program prints. None where it is missing, fails or takes too long."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, check=True)
        return answer.stdout.decode(errors="replace").strip()
    return None
