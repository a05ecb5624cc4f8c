"""Tells from a file's frame whether it is whole."""

import contextlib
import itertools
import json
import pickletools
import re
import zipfile
import zlib
from pathlib import Path

from ..machine.facts.paths import path_facts

_LARGEST_INDEX = 64 << 20
_MOST_OPCODES = 500_000


def inspect(path: Path) -> tuple[bool | None, tuple[str, ...]]:
    """Whether the file is whole, or None if its format does not tell; and the names of the files that it refers to."""
    if (facts := path_facts("/", (str(path),)).get(str(path))) and facts.damage:
        return False, ()
    with (
        contextlib.suppress(OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error),
        path.open("rb") as file,
    ):
        # torch.distributed.checkpoint writes this index last, and names the ranks' parts in it.
        if path.name.endswith(".metadata"):
            content = file.read(_LARGEST_INDEX)
            return content.endswith(b"."), tuple({name.decode() for name in re.findall(rb"__\d+_\d+\.distcp", content)})
        if path.suffix == ".json" and facts and facts.size <= _LARGEST_INDEX:
            return _json_is_whole(file.read()), ()
        if path.suffix in (".safetensors", ".distcp"):
            return True, ()
        if file.read(4) == b"PK\x03\x04":
            with zipfile.ZipFile(file) as archive:
                return not _lacks_tensors(archive), ()
    return None, ()


def _json_is_whole(content: bytes) -> bool | None:
    """None where it is no JSON at all. Only the first value counts, as some scripts add one a line."""
    try:
        json.JSONDecoder().raw_decode(text := content.decode("utf-8-sig", "replace").strip())
    except json.JSONDecodeError as error:
        breaks_off = error.msg.startswith("Unterminated") or len(text) - error.pos < len("-Infinity")
        return False if breaks_off else None
    return True


def _lacks_tensors(archive: zipfile.ZipFile) -> bool:
    """Whether torch.save was interrupted by an exception. It then closes the archive properly, without the rest."""
    names = {name.partition("/")[2]: name for name in archive.namelist()}
    if "data.pkl" not in names:
        # torch.export writes the same kind of archive, with no pickle at its top.
        return ".data/serialization_id" in names and "archive_format" not in names
    key = None
    # The pickle is only read, never run. Each tensor in it is a tuple with the number of its record.
    with archive.open(names["data.pkl"]) as pickled:
        for opcode, argument, _ in itertools.islice(pickletools.genops(pickled), _MOST_OPCODES):
            if opcode.name == "MARK":
                key = None
            elif isinstance(argument, str) and argument.isdecimal():
                key = argument
            elif opcode.name == "BINPERSID" and key and f"data/{key}" not in names:
                return True
    return False
