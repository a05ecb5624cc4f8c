"""Which host keys are trusted. Unlike asyncssh's reader, this one skips bad lines and adds new keys."""

import base64
import contextlib
import hmac
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

import asyncssh
from asyncssh import SSHKey

from ..link import NodeDown
from .files import load, matches, text_lines
from .settings import Settings

_KEY_ALGORITHMS = [
    "ssh-ed25519",
    *(f"ecdsa-sha2-nistp{bits}" for bits in (256, 384, 521)),
    "rsa-sha2-512",
    "rsa-sha2-256",
    "ssh-rsa",
]


def _digest(salt: bytes, name: str) -> str:
    return base64.b64encode(hmac.digest(salt, os.fsencode(name), "sha1")).decode()


@dataclass(frozen=True)
class KnownKey:
    marker: str
    hosts: str
    key_text: str
    salt: bytes | None

    def key_for(self, name: str) -> SSHKey | None:
        if self.salt is None:
            applies = matches(name, self.hosts.lower().split(","))
        else:
            applies = self.hosts.endswith("|" + _digest(self.salt, name))
        try:
            return asyncssh.import_public_key(self.key_text) if applies else None
        except ValueError:
            return None


def parse_known_hosts(data: bytes) -> list[KnownKey]:
    entries = []
    for line in text_lines(data):
        words = line.split()
        marker = words.pop(0) if line.startswith("@") else ""
        if len(words) >= 3 and not line.startswith("#"):
            with contextlib.suppress(ValueError):
                salt = base64.b64decode(words[0].split("|")[2]) if words[0].startswith("|1|") else None
                entries.append(KnownKey(marker, words[0], " ".join(words[1:3]), salt))
    return entries


@dataclass
class HostTrust:
    """What the files say about one host."""

    name: str
    keys: list[SSHKey] = field(default_factory=list)
    authorities: list[SSHKey] = field(default_factory=list)
    revoked: list[SSHKey] = field(default_factory=list)
    is_known: bool = False
    source: str | None = None

    @property
    def algorithms(self) -> list[str]:
        """The host key types to ask for.

        Known types come first, or a server that prefers another would seem to have changed its key.
        """
        known = {algorithm.decode() for key in self.keys for algorithm in key.sig_algorithms}
        plain = sorted(_KEY_ALGORITHMS, key=lambda algorithm: algorithm not in known)
        certified = [f"{algorithm}-cert-v01@openssh.com" for algorithm in plain] if self.authorities else []
        return certified + plain

    def changed(self, key: SSHKey) -> NodeDown:
        message = (
            f"The host key of {self.name} has changed; it is now {describe(key)}. "
            "Either the machine was reinstalled, or another one is answering in its place."
        )
        if self.source is None:
            return NodeDown("host key", message, "If you expected this, start rankdeck again.")
        forget = shlex.join(["ssh-keygen", "-R", self.name, "-f", self.source])
        return NodeDown("host key", message, f"If you expected this, run: {forget}")


def describe(key: SSHKey) -> str:
    return f"{key.get_algorithm()} {key.get_fingerprint()}"


class KnownHosts:
    def __init__(self) -> None:
        self._unsaved: dict[str, SSHKey] = {}

    def look_up(self, settings: Settings) -> HostTrust:
        bare = (settings.host_key_alias or settings.hostname).lower()
        with_port = settings.port != 22 and not settings.host_key_alias
        trust = self._read(f"[{bare}]:{settings.port}" if with_port else bare, settings)
        if with_port and not trust.is_known:
            # ssh takes a key listed for the bare name too, but a different one is no sign of a change.
            fallback = self._read(bare, settings)
            trust.keys += fallback.keys
            trust.authorities += fallback.authorities
            trust.revoked += fallback.revoked
        return trust

    def mix_up(self, trust: HostTrust, key: SSHKey, nodes: Mapping[str, Settings]) -> NodeDown | None:
        """The error for a host that answered with a wrong `key`, if that is known as the key of one of `nodes`."""
        for node, settings in nodes.items():
            if (other := self.look_up(settings)).name != trust.name and key in other.keys:
                return NodeDown(
                    "host key",
                    f"{trust.name} now leads to the machine known as {node} ({other.name}), going by its host key. "
                    "The router has probably given the machines other addresses.",
                    "Reserve each machine's old address in the router's DHCP settings, and reconnect them. "
                    "Or set each `host` in cluster.toml to a name that follows its machine, such as HOSTNAME.local.",
                )
        return None

    def _read(self, name: str, settings: Settings) -> HostTrust:
        trust = HostTrust(name)
        lists = {"": trust.keys, "@cert-authority": trust.authorities, "@revoked": trust.revoked}
        for path in settings.known_hosts_files:
            for entry in load(path, parse_known_hosts) or []:
                if entry.marker in lists and (key := entry.key_for(name)):
                    lists[entry.marker].append(key)
                    trust.source = trust.source if entry.marker else trust.source or path
        if name in self._unsaved:
            trust.keys.append(self._unsaved[name])
        trust.is_known = bool(trust.keys)
        return trust

    def add(self, settings: Settings, key: SSHKey) -> None:
        """Save a new host key. Where the key cannot be saved, it is trusted until rankdeck ends."""
        trust = self.look_up(settings)
        if trust.is_known:
            # Another node on the same machine was first.
            if key not in trust.keys:
                raise trust.changed(key)
            return
        if settings.new_keys_file:
            with contextlib.suppress(OSError):
                _append(settings.new_keys_file, _line(trust.name, key, settings.hash_known_hosts))
        is_unchecked = settings.checking == "no" and not settings.new_keys_file
        if not is_unchecked and not self.look_up(settings).is_known:
            self._unsaved[trust.name] = key


def _line(name: str, key: SSHKey, hashed: bool) -> bytes:
    if hashed:
        salt = os.urandom(20)
        name = f"|1|{base64.b64encode(salt).decode()}|{_digest(salt, name)}"
    return b" ".join([os.fsencode(name), key.algorithm, base64.b64encode(key.public_data)]) + b"\n"


def _append(path: str, line: bytes) -> None:
    os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
    with open(path, "a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)
