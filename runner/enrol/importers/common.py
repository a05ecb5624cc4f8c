"""Values that several formats spell alike."""

import re

from ...config.load import MAX_NODES
from ...errors import UsageError
from ..naming import is_this_machine
from .model import Imported

MAX_PROCESSES = 128
DEFAULT_PORT = 29500


def number(text: str, what: str, least: int, most: int) -> int:
    """`text` as a whole number within bounds. `what` names the value and its place in the error."""
    if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise UsageError(f"{what} is `{text[:40]}`.", f"It must be a whole number from {least} to {most}.")
    return int(text)


def machine_count(text: str, what: str) -> int:
    return number(text, what, 1, MAX_NODES)


def is_loopback(host: str) -> bool:
    return is_this_machine(host) or host in ("::1", "0.0.0.0", "::") or bool(re.fullmatch(r"127(\.\d+){3}", host))


def gpu_list(text: str) -> list[int | str] | None:
    """CUDA_VISIBLE_DEVICES as the key `gpus`; None where that cannot say it."""
    words = [word.strip() for word in text.split(",") if word.strip() not in ("", "-1")]
    if not all(re.fullmatch(r"[0-9]{1,4}|GPU-[0-9a-f-]{36}", word) for word in words):
        return None
    return list(dict.fromkeys(int(word) if word.isdecimal() else word for word in words))


def take_port(imported: Imported, text: str, what: str) -> None:
    if (port := number(text, what, 0, 65535)) >= 1024 and port != DEFAULT_PORT:
        imported.job["port"] = port
    else:
        imported.drop(f"port {port}", f"rankdeck takes the first free one from {DEFAULT_PORT}")
