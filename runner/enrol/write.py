"""Names new nodes and jobs, and adds their tables to cluster.toml."""

import dataclasses
import ipaddress
import itertools
import re
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from ..config.edit import edit_config, parse_content, with_text
from ..config.load import NAME
from ..config.model import Config
from ..config.target import parse_target
from ..config.text_files import decode_text
from ..errors import UsageError

Table = Mapping[str, Any]
_THIS_MACHINE = ("local", "localhost")


@dataclass(frozen=True)
class Tables:
    """New entries for cluster.toml. `name` is the project's, and is written only into a new file."""

    nodes: Mapping[str, Table] = field(default_factory=dict)
    jobs: Mapping[str, Table] = field(default_factory=dict)
    name: str | None = None


def is_this_machine(host: str) -> bool:
    """With a user or a port, even localhost is reached over SSH."""
    return host.lower() in _THIS_MACHINE


def is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def check_host(host: str) -> None:
    try:
        parse_target(host)
    except ValueError as error:
        raise UsageError(f"{error}.", "Name each machine as you would to ssh, or `local` for this one.") from None


def name_for(host: str, hostname: str | None = None) -> str:
    """The host's first label. An address gives way to `hostname`, the machine's own word for itself."""
    name = socket.gethostname() if is_this_machine(host) else parse_target(host).host
    if is_address(name) and not hostname:
        return name
    return (hostname if hostname and is_address(name) else name).partition(".")[0].lower()


def table_for(host: str) -> dict[str, object]:
    return {"local": True} if is_this_machine(host) else {"host": host}


def node_with(host: str, config: Config) -> str | None:
    """The node of `config` that is reached in the same way."""
    for node in config.nodes.values():
        if node.local if is_this_machine(host) else not node.local and node.target == host:
            return node.name
    return None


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


def already_exists(path: Path) -> UsageError:
    return UsageError(f"{path} exists already, and is left as it is.", "Add to it: rankdeck add HOST")


def save(path: Path, tables: Tables, *, must_be_new: bool = False, dry_run: bool = False) -> tuple[Config, str]:
    """Append `tables` to `path`, or create it. Returns the config that results, and the text that was added."""
    addition = ""

    def append(old: bytes) -> bytes:
        nonlocal addition
        if must_be_new and path.exists():
            raise already_exists(path)
        decode_text(old, str(path))
        addition = _render(tables, new_file=not old)
        nodes = _checked(path.absolute(), old, addition, tables).nodes
        # `local = true` under [defaults] would turn a new host into this machine.
        captured = [name for name, table in tables.nodes.items() if "host" in table and nodes[name].local]
        remote = {name: {**tables.nodes[name], "local": False} for name in captured}
        addition = _render(dataclasses.replace(tables, nodes={**tables.nodes, **remote}), new_file=not old)
        return with_text(old, addition)

    return edit_config(path, append, dry_run=dry_run), addition


def _render(tables: Tables, new_file: bool) -> str:
    parts: list[Table] = [{"name": tables.name}] if new_file and tables.name else []
    sections = (("nodes", tables.nodes), ("jobs", tables.jobs))
    entries = [{section: {name: table}} for section, named in sections for name, table in named.items()]
    return "\n".join(tomli_w.dumps(part) for part in (*parts, *entries))


def _checked(path: Path, old: bytes, addition: str, tables: Tables) -> Config:
    """The config with `addition`. If that is not valid, the error says whether the old text or the new is at fault."""
    content = with_text(old, addition)
    try:
        config = parse_content(content, path)
        for name in tables.jobs:
            config.job(name)
        return config
    except UsageError as error:
        if not old:
            raise
        parse_content(old, path)
        raise UsageError(
            f"{path} is left as it is, as it would not be valid with the new tables. {error.message}",
            f"Add these settings by hand:\n{addition}",
        ) from None
