"""Creates cluster.toml or appends to it. What the user wrote stays byte for byte, and a failure changes nothing."""

import contextlib
import dataclasses
import fcntl
import itertools
import os
import re
import stat
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from ..agent.base.encoding import encoding_of
from ..config.encoding import decode_text
from ..config.load import NAME, parse_config
from ..config.model import Config
from ..errors import UsageError

Table = Mapping[str, Any]


@dataclass(frozen=True)
class Tables:
    """New entries for cluster.toml. `name` is the project's, and is written only into a new file."""

    nodes: Mapping[str, Table] = field(default_factory=dict)
    jobs: Mapping[str, Table] = field(default_factory=dict)
    name: str | None = None


@dataclass(frozen=True)
class Merged:
    addition: str
    content: bytes
    config: Config


def unique_name(wanted: str, taken: Collection[str], fallback: str = "node") -> str:
    """`wanted`, made fit to name a node or a job, and numbered if it is taken."""
    base = re.sub(r"[^\w-]+", "-", wanted).strip("-")[:56] or fallback
    numbered = (f"{base}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([base], numbered) if name not in taken)


def check_new_name(name: str, taken: Collection[str], kind: str) -> None:
    if not NAME.fullmatch(name):
        raise UsageError(f"`{name}` cannot be a {kind}'s name.", "Use up to 63 letters, digits, . _ and -.")
    if name in taken:
        raise UsageError(f"There is a {kind} `{name}` already.", "Choose another name.")


def _render(tables: Tables, new_file: bool) -> str:
    parts: list[Table] = [{"name": tables.name}] if new_file and tables.name else []
    sections = (("nodes", tables.nodes), ("jobs", tables.jobs))
    entries = [{section: {name: table}} for section, named in sections for name, table in named.items()]
    return "\n".join(tomli_w.dumps(part) for part in (*parts, *entries))


def preview(path: Path, tables: Tables) -> Merged:
    """What `save` would make, after the same checks."""
    with _explained(path):
        return _merge(path.absolute(), path.read_bytes() if path.exists() else None, tables)


def save(path: Path, tables: Tables, *, must_be_new: bool = False) -> Config:
    """Append `tables` to `path`, or create it."""
    path = path.absolute()
    # A link to the file stays a link.
    real = Path(os.path.realpath(path))
    with _explained(path), _locked(real.parent):
        old = real.read_bytes() if real.exists() else None
        if old is not None and must_be_new:
            raise already_exists(path)
        if old is not None:
            _require_writable(path)
        merged = _merge(path, old, tables)
        _replace(real, merged.content)
    return merged.config


def set_tunnel(path: Path, value: str) -> Config:
    """Write `tunnel = value` into a cluster.toml that lacks the key, below the comments that it opens with."""
    real = Path(os.path.realpath(path))
    with _explained(path), _locked(real.parent):
        old = real.read_bytes()
        config = parse_config(decode_text(old, str(path)), path)
        if config.tunnel is not None:
            return config
        _require_writable(path)
        encoding = encoding_of(old)
        text = old.decode(encoding)
        newline = _newline(text)
        # Only comments that a blank line sets apart: others may be about the table that follows them.
        heading = re.match(r"\ufeff?(?:(?:#[^\r\n]*(?:\r\n|\n|\r(?!\n)))+(?:\r\n|\n|\r))?", text)
        assert heading
        before, after = text[: heading.end()], text[heading.end() :]
        gap = newline if after.startswith(("[", "#")) else ""
        content = f'{before}tunnel = "{value}"{newline}{gap}{after}'.encode(encoding)
        config = parse_config(decode_text(content, str(path)), path)
        _replace(real, content)
    return config


def _require_writable(path: Path) -> None:
    if not os.access(path, os.W_OK):
        raise UsageError(f"{path} is read-only.", "Make it writable: chmod u+w")


def _newline(text: str) -> str:
    found = re.search(r"\r\n|\r|\n", text)
    return found[0] if found else "\n"


def already_exists(path: Path) -> UsageError:
    return UsageError(f"{path} exists already, and is left as it is.", "Add to it: rankdeck add HOST")


def _merge(path: Path, old: bytes | None, tables: Tables) -> Merged:
    merged = _append(path, old or b"", tables)
    # `local = true` under [defaults] would turn a new host into this machine.
    captured = [name for name, table in tables.nodes.items() if "host" in table and merged.config.nodes[name].local]
    if not captured:
        return merged
    nodes = {**tables.nodes, **{name: {**tables.nodes[name], "local": False} for name in captured}}
    return _append(path, old or b"", dataclasses.replace(tables, nodes=nodes))


def _append(path: Path, old: bytes, tables: Tables) -> Merged:
    addition = _render(tables, new_file=not old)
    text, encoding = decode_text(old, str(path)), encoding_of(old)
    gap = "" if text.endswith("\n\n") or not text else "\n" if text.endswith("\n") else "\n\n"
    content = old + _encoded((gap + addition).replace("\n", _newline(old.decode(encoding))), encoding)
    try:
        config = parse_config(decode_text(content, str(path)), path)
        for name in tables.jobs:
            config.job(name)
        return Merged(addition, content, config)
    except UsageError as error:
        if not old:
            raise
        parse_config(text, path)
        raise UsageError(
            f"{path} is left as it is, as it would not be valid with the new tables. {error.message}",
            f"Add these settings by hand:\n{addition}",
        ) from None


def _encoded(text: str, encoding: str) -> bytes:
    try:
        return text.encode(encoding)
    except UnicodeEncodeError:
        raise UsageError("A name or command holds bytes that are not text.", "Use UTF-8.") from None


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}.", "Check the folder, its permissions and the free space."
        ) from None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two writers take turns, so neither loses the other's tables."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # Some network file systems cannot lock a folder.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        # Made by `open`, unlike a temporary file, so that a new config gets the user's umask.
        draft = Path(scratch, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            before = path.stat()
            with contextlib.suppress(PermissionError):
                os.chown(draft, before.st_uid, before.st_gid)
            draft.chmod(stat.S_IMODE(before.st_mode))
        draft.replace(path)
