"""The ends of many keepers' logs in one answer."""

import os

from ..model.run_folder import RunFolder


def tails(project: str, folders: list[str], size: int) -> list[tuple[bytes, bool]]:
    """For each folder, the whole lines in its log's last `size` bytes, and whether the log has more before them."""
    return [_tail(RunFolder.named(project, name), size) for name in folders]


def _tail(folder: RunFolder, size: int) -> tuple[bytes, bool]:
    try:
        with folder.log.open("rb") as log:
            start = log.seek(max(0, log.seek(0, os.SEEK_END) - size))
            data = log.read(size)
    except OSError:
        return b"", False
    first = data.find(b"\n") + 1 if start else 0
    return data[first : data.rfind(b"\n") + 1], start > 0
