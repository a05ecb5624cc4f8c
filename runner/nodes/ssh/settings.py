"""How to reach one host: its target and ssh_config options, with defaults and %-tokens filled in."""

import getpass
import hashlib
import os
import re
import socket
from dataclasses import dataclass
from typing import Literal

from ...config.target import Target, parse_port, parse_target
from ..link import NodeDown
from .config import Options, options_for

CONNECT_TIMEOUT = 10.0
_DEFAULT_KEYS = [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa", "ed25519_sk", "ecdsa_sk")]
_USER_KNOWN_HOSTS = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]
_GLOBAL_KNOWN_HOSTS = ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"]
_METHOD_SWITCHES = {
    "gssapi-with-mic": ("gssapiauthentication", False),
    "publickey": ("pubkeyauthentication", True),
    "keyboard-interactive": ("kbdinteractiveauthentication", True),
    "password": ("passwordauthentication", True),
}
_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}

Checking = Literal["yes", "ask", "accept-new", "no"]
_CHECKING: dict[str, Checking] = {
    "yes": "yes",
    "true": "yes",
    "ask": "ask",
    "accept-new": "accept-new",
    "no": "no",
    "off": "no",
    "false": "no",
}


@dataclass(frozen=True)
class Settings:
    alias: str
    hostname: str
    port: int
    user: str
    family: int
    timeout: float
    jumps: tuple[Target, ...]
    proxy_command: str | None
    methods: tuple[str, ...]
    may_ask: bool
    identity_file: str | None
    """The key that cluster.toml names. It leads `identity_files`."""
    identity_files: tuple[str, ...]
    certificate_files: tuple[str, ...]
    identities_only: bool
    agent: str | None
    host_key_alias: str | None
    checking: Checking
    known_hosts_files: tuple[str, ...]
    new_keys_file: str | None
    hash_known_hosts: bool

    @property
    def place(self) -> str:
        return self.hostname if self.port == 22 else f"{self.hostname} port {self.port}"

    @property
    def account(self) -> str:
        return f"{self.user}@{self.place}"

    def command(self, program: str) -> str:
        """How the user would point ssh or ssh-copy-id at this host."""
        port = "" if self.port == 22 else f" -p {self.port}"
        return f"{program}{port} {self.user}@{self.alias}"


def _local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise ValueError("this account has no name; set USER") from None


def _seconds(text: str) -> float:
    if not re.fullmatch(r"([0-9]+[smhdw])*[0-9]*", text.lower()):
        raise ValueError(f"ConnectTimeout {text!r} is not a time")
    return sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)(\D?)", text.lower()))


def build_settings(target: Target, options: Options, identity_file: str | None = None) -> Settings:
    """Turn ssh_config's options into settings. Raises ValueError for a value that ssh would reject too."""

    def value(keyword: str) -> str | None:
        text = options.get(keyword, ["none"])[0]
        return None if text.lower() == "none" else text

    def flag(keyword: str, default: bool = False) -> bool:
        text = value(keyword)
        return default if text is None else text.lower() not in ("no", "false")

    hostname = options["hostname"][0]
    hostname = hostname if ":" in hostname else hostname.lower()
    port = target.port or parse_port(value("port") or "22")
    user = target.user or value("user") or _local_user()
    tokens = {
        "%": "%",
        "C": hashlib.sha1(os.fsencode(f"{socket.gethostname()}{hostname}{port}{user}")).hexdigest(),
        "d": os.path.expanduser("~"),
        "h": hostname,
        "i": str(os.getuid()),
        "k": value("hostkeyalias") or target.host,
        "L": socket.gethostname().partition(".")[0],
        "l": socket.gethostname(),
        "n": target.host,
        "p": str(port),
        "r": user,
        "u": _local_user(),
    }

    def expand(text: str) -> str:
        return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def paths(keyword: str, default: list[str]) -> tuple[str, ...]:
        named = (path for path in options.get(keyword, default) if path.lower() != "none")
        return tuple(os.path.expanduser(os.path.expandvars(expand(path))) for path in named)

    checking = (value("stricthostkeychecking") or "ask").lower()
    if checking not in _CHECKING:
        raise ValueError(f"StrictHostKeyChecking {checking!r} is none of yes, ask, accept-new and no")
    agent = next(iter(paths("identityagent", ["SSH_AUTH_SOCK"])), None)
    methods = (value("preferredauthentications") or ",".join(_METHOD_SWITCHES)).split(",")
    user_files = paths("userknownhostsfile", _USER_KNOWN_HOSTS)
    own_key = (os.path.expanduser(identity_file),) if identity_file else ()
    jumps, proxy_command = value("proxyjump"), value("proxycommand")
    return Settings(
        alias=target.host,
        hostname=hostname,
        port=port,
        user=user,
        family=_FAMILIES.get((value("addressfamily") or "").lower(), socket.AF_UNSPEC),
        timeout=_seconds(value("connecttimeout") or "0") or CONNECT_TIMEOUT,
        jumps=tuple(parse_target(jump) for jump in expand(jumps).split(",")) if jumps else (),
        proxy_command=expand(proxy_command) if proxy_command else None,
        methods=tuple(m for m in methods if m in _METHOD_SWITCHES and flag(*_METHOD_SWITCHES[m])),
        may_ask=not flag("batchmode"),
        identity_file=own_key[0] if own_key else None,
        identity_files=tuple(dict.fromkeys(own_key + paths("identityfile", _DEFAULT_KEYS))),
        certificate_files=paths("certificatefile", []),
        identities_only=flag("identitiesonly"),
        agent=os.environ.get(agent) if agent == "SSH_AUTH_SOCK" else agent,
        host_key_alias=value("hostkeyalias"),
        checking=_CHECKING[checking],
        known_hosts_files=user_files + paths("globalknownhostsfile", _GLOBAL_KNOWN_HOSTS),
        new_keys_file=user_files[0] if user_files and user_files[0] != os.devnull else None,
        hash_known_hosts=flag("hashknownhosts"),
    )


async def settings_for(target: Target, identity_file: str | None = None) -> Settings:
    options = await options_for(target)
    try:
        return build_settings(target, options, identity_file)
    except ValueError as error:
        message = f"The ssh configuration for {target.host} is wrong: {error}."
        raise NodeDown("ssh config", message, "Correct it in ~/.ssh/config.") from None
