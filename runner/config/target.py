"""The `[user@]host[:port]` that names a machine."""

import ipaddress
import os
import re
from dataclasses import dataclass

_FORM = "write [user@]host[:port], as in dev@laptop.lan:2222"
# Names end up in a ProxyCommand's shell line, so nothing that a shell acts on is let in.
_HOST = re.compile(r"\w[\w.+=~-]*")
_USER = re.compile(r"\w[\w.+=@\\-]*\$?")
_ZONE = re.compile(r"[\w.-]*")


@dataclass(frozen=True)
class Target:
    """What is None is left to ssh_config."""

    user: str | None
    host: str
    port: int | None


def parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise ValueError(f"the port {text!r} is not a number from 1 to 65535")
    return int(text)


def _is_ipv6(text: str) -> bool:
    try:
        return bool(_ZONE.fullmatch(ipaddress.IPv6Address(text).scope_id or ""))
    except ValueError:
        return False


def parse_target(text: str) -> Target:
    """Also reads `[::1]:22`, a bare IPv6 address and `ssh://…`. Raises ValueError with the fix."""
    if any(character.isspace() for character in text):
        raise ValueError(f"{text!r} has a space in it: {_FORM}; ssh's options go in ~/.ssh/config")
    user, at, place = text.removeprefix("ssh://").rpartition("@")
    if user.startswith("-") or place.startswith("-"):
        raise ValueError(f"{text!r} starts with '-', as an option of ssh does: {_FORM}")
    if at and not _USER.fullmatch(user):
        raise ValueError(f"{text!r} has no valid user name before the '@': {_FORM}")
    if _is_ipv6(place):
        return Target(user or None, place, None)
    parts = re.fullmatch(r"\[(.*)\](?::(.*))?", place) or re.fullmatch(r"([^:]*)(?::([^:]*))?", place)
    if not parts or not (_HOST.fullmatch(parts[1]) or _is_ipv6(parts[1])):
        hint = "; an IPv6 address with a port is [fd00::1]:22" if place.count(":") > 1 else ""
        raise ValueError(f"{text!r} has no valid host name or address: {_FORM}{hint}")
    return Target(user or None, parts[1], None if parts[2] is None else parse_port(parts[2]))


def target_arguments(target: Target) -> list[str]:
    """The end of an OpenSSH command line that names `target`."""
    user = ["-l", target.user] if target.user else []
    port = ["-p", str(target.port)] if target.port else []
    return [*user, *port, "--", target.host]


def ssh_argv(host: str, identity_file: str | None = None) -> list[str]:
    """The OpenSSH command for an interactive shell on `host`."""
    identity = ["-i", os.path.expanduser(identity_file)] if identity_file else []
    return ["ssh", *identity, *target_arguments(parse_target(host))]
