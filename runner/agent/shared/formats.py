"""What a file's name and frame say: whether it is a checkpoint, a log or a draft, and whether it is whole."""

import contextlib
import itertools
import json
import pickletools
import posixpath
import re
import zipfile
import zlib
from pathlib import Path

from ..machine.facts.paths import CHECKPOINT_SUFFIXES, path_facts

DCP_INDEX = ".metadata"
"""torch.distributed.checkpoint writes this last, and names every rank's part in it."""
_CHECKPOINTS = (*CHECKPOINT_SUFFIXES, ".distcp", DCP_INDEX, ".pkl", ".npz", ".npy", ".h5", ".msgpack")
_LOG = re.compile(r"\.(log|out|err|csv|tsv|jsonl|wandb)$|tfevents|(^|[/_.-])logs?([_.-][^/]*)?\.txt$")
_DRAFT = re.compile(r"(\.(tmp|temp|part|partial|incomplete)|~)(/|$)|(^|/)(\.tmp|tmp-checkpoint)")
_LARGEST_INDEX = 64 << 20
_MOST_OPCODES = 500_000


def is_checkpoint(path: str) -> bool:
    return path.endswith(_CHECKPOINTS)


def is_log(path: str) -> bool:
    """Whether the file only ever grows, so that any state of it is worth copying and none is a save."""
    return bool(_LOG.search(path))


def is_draft(path: str) -> bool:
    """Whether the name is one that scripts write to before they rename."""
    return bool(_DRAFT.search(path))


def series(path: str) -> str:
    """`path` without its numbers, which is what the saves of one script have in common."""
    return re.sub(r"[_-]?\d+(\.\d+)?", "", path)


def inspect(path: Path) -> tuple[bool | None, tuple[str, ...]]:
    """Whether the file is whole, or None if its format does not tell; and the names of the files that it refers to."""
    if is_log(str(path)):
        return None, ()
    if (facts := path_facts("/", (str(path),)).get(str(path))) and facts.damage:
        return False, ()
    with (
        contextlib.suppress(OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error),
        path.open("rb") as file,
    ):
        if path.name == DCP_INDEX:
            content = file.read(_LARGEST_INDEX)
            return content.endswith(b"."), tuple({name.decode() for name in re.findall(rb"__\d+_\d+\.distcp", content)})
        if path.suffix == ".json":
            json.loads(file.read(_LARGEST_INDEX))
            return True, ()
        if path.suffix in (".safetensors", ".distcp"):
            return True, ()
        if file.read(4) == b"PK\x03\x04":
            with zipfile.ZipFile(file) as archive:
                return not _lacks_tensors(archive), ()
    return None, ()


def _lacks_tensors(archive: zipfile.ZipFile) -> bool:
    """Whether torch.save was interrupted by an exception. It then closes the archive properly, without the rest."""
    names = {name.partition("/")[2]: name for name in archive.namelist()}
    if "data.pkl" not in names:
        return ".data/serialization_id" in names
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


def lacks_last_file(paths: set[str]) -> bool:
    """Whether these are part of a save of Hugging Face's Trainer or torch.distributed.checkpoint, without its end."""
    for path in paths:
        folder, name = posixpath.split(path)
        by_trainer = re.search(r"checkpoint-\d+$", folder) and re.fullmatch(
            r"training_args\.bin|rng_state.*\.pth", name
        )
        last = "trainer_state.json" if by_trainer else DCP_INDEX if name.endswith(".distcp") else None
        if last and posixpath.join(folder, last) not in paths:
            return True
    return False
