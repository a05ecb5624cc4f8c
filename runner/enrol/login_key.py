"""Replaces a password login by the user's key."""

import getpass
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import asyncssh

from ..agent.setup import authorized_keys
from ..config.target import parse_target
from ..errors import RankdeckError
from ..nodes.cluster import Cluster
from ..nodes.ssh.keys import KeyFile
from ..nodes.ssh.settings import settings_for
from ..reporting import Report

Consent = bool | Callable[[str], Awaitable[bool]]
"""The answer, or a function that puts a whole yes-or-no question to the user."""


async def offer_key(cluster: Cluster, node: str, consent: Consent, report: Report) -> None:
    """Install the key that a login to `node` offers first, making one where there is none."""
    entry = cluster.config.nodes[node]
    paths = (await settings_for(parse_target(entry.target), entry.identity_file)).identity_files
    path, key = _first_key(paths)
    question = f"Install your public key ({path}) on {entry.target}?"
    if key is None:
        question = f"You have no SSH key. Make {path}, with no passphrase, and install it on {entry.target}?"
    if not (consent if isinstance(consent, bool) else await consent(question)):
        report(f"{entry.target} will ask for its password at every command; `ssh-copy-id` ends that.")
        return
    if key is None:
        key = _make_key(Path(path))
        report(f"Made the key {path}.")
    await cluster.agent(node).call(authorized_keys.authorize, key.export_public_key().decode().strip())
    (await cluster.dialer.connect(entry.target, entry.identity_file)).close()
    if cluster.dialer.used_password(entry.target):
        raise RankdeckError(
            f"{entry.target} has your key now, but still asks for the password.",
            "There, run `chmod go-w ~ ~/.ssh ~/.ssh/authorized_keys`, and check PubkeyAuthentication in "
            "/etc/ssh/sshd_config.",
        )
    report(f"{entry.target} now lets your key in.")


def _first_key(paths: Sequence[str]) -> tuple[str, asyncssh.SSHKey | None]:
    """With no key, the path is where a new one would be found."""
    for path in paths:
        if (file := KeyFile.read(path)) and file.data and file.public:
            return path, file.public
    if unused := [path for path in paths if not os.path.lexists(path) and not os.path.lexists(f"{path}.pub")]:
        return unused[0], None
    raise RankdeckError("None of your keys can be read.", "Make one with ssh-keygen, then run ssh-copy-id.")


def _make_key(path: Path) -> asyncssh.SSHKey:
    key = asyncssh.generate_private_key("ssh-ed25519", comment=f"{getpass.getuser()}@{socket.gethostname()}")
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(key.export_private_key())
        Path(f"{path}.pub").write_bytes(key.export_public_key())
    except OSError as error:
        raise RankdeckError(f"Cannot write {path}: {error.strerror}.", "Make a key with ssh-keygen.") from None
    return key
