"""The name and the table that a new node gets from its host."""

import ipaddress
import socket

from ..config.model import Config
from ..config.target import parse_target
from ..errors import UsageError

_THIS_MACHINE = ("local", "localhost")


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
