"""The user's keys, in the order to offer them. A passphrase is asked only once a server wants the key."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

import asyncssh
from asyncssh import SSHCertificate, SSHKey, SSHKeyPair

from ...agent.base.clock import in_time
from ..link import Prompter
from .files import load
from .questions import TRIES

Unlock = Callable[["KeyFile"], Awaitable[SSHKey | None]]


def _private_key(data: bytes, passphrase: str | None = None) -> SSHKey | None:
    try:
        # Checking the primes of the user's own RSA key takes longer than many connections.
        return asyncssh.import_private_key(data, passphrase, unsafe_skip_rsa_key_validation=True)
    except ValueError:
        return None


def _public_key(data: bytes) -> SSHKey | None:
    try:
        return asyncssh.import_public_key(data)
    except ValueError:
        return None


def _certificate(data: bytes) -> SSHCertificate | None:
    try:
        return asyncssh.import_certificate(data)
    except ValueError:
        return None


@dataclass(frozen=True)
class KeyFile:
    path: str
    data: bytes
    """Empty where only the .pub file is here, to name a key that the agent holds."""
    private: SSHKey | None
    public: SSHKey | None
    """None for an encrypted key in an old format with no .pub file beside it."""

    @classmethod
    def read(cls, path: str) -> "KeyFile | None":
        data, private = load(path, bytes) or b"", load(path, _private_key)
        public = private or load(path, _public_key) or load(f"{path}.pub", _public_key)
        return cls(path, data, private, public) if data or public else None

    @property
    def is_locked(self) -> bool:
        return self.private is None and b"PRIVATE KEY" in self.data

    async def ask_passphrase(self, prompter: Prompter) -> SSHKey | None:
        question = f"Passphrase for {self.path}"
        for attempt in range(TRIES):
            passphrase = await prompter.secret(f"That was wrong. {question}" if attempt else question)
            if not passphrase:
                break
            if key := await asyncio.to_thread(_private_key, self.data, passphrase):
                return key
        return None


class FilePair(SSHKeyPair):
    """A key file that asks for its passphrase only when the server has accepted its public half.

    asyncssh's own late passphrase needs a .pub file and blocks a thread while the user types. This class relies
    instead on its undocumented `sign_async` hook, which is why pyproject.toml bounds asyncssh's version.
    Each connection needs its own, as asyncssh stores the agreed signature type in it.
    """

    def __init__(self, file: KeyFile, key: SSHKey, unlock: Unlock):
        kinds = key.sig_algorithms
        super().__init__(key.algorithm, key.algorithm, kinds, kinds, key.public_data, None)
        self._file = file
        self._unlock = unlock

    async def sign_async(self, data: bytes) -> bytes:
        if not (key := self._file.private or await self._unlock(self._file)):
            raise ValueError("the key stays locked")  # asyncssh goes on to the next one
        return key.sign(data, self.sig_algorithm)


def with_certificates(pair: SSHKeyPair, paths: Iterable[str]) -> list[SSHKeyPair]:
    """The ways to offer one key: with each of its certificates, and then on its own."""
    certified = []
    for path in dict.fromkeys(paths):
        if (certificate := load(path, _certificate)) and certificate.key.public_data == pair.public_data:
            certified.append(copy.copy(pair))
            certified[-1].set_certificate(certificate)
    return [*certified, pair]


async def agent_pairs(agent: asyncssh.SSHAgentClient) -> list[SSHKeyPair]:
    """The keys that the SSH agent holds. Empty if it is gone or stuck, as the key files may still do."""
    try:
        pairs = list(await in_time(agent.get_keys(), 3))
    except (ValueError, asyncio.TimeoutError):
        return []
    for pair in pairs:
        # sshd refuses the old name, and asyncssh 2.24 tries the new one only while another key is left.
        if pair.algorithm == b"ssh-rsa-cert-v01@openssh.com":
            pair.algorithm = b"rsa-sha2-256-cert-v01@openssh.com"
    return pairs


def in_order(
    files: list[KeyFile], held: list[SSHKeyPair], first: str | None, identities_only: bool
) -> list[KeyFile | SSHKeyPair]:
    """The keys to offer, each once, as servers allow few tries. Likely ones lead, and locked ones come last."""
    listed = {file.public.public_data: file.path for file in files if file.public}
    in_agent = {listed[pair.public_data] for pair in held if pair.public_data in listed}
    ranked: list[tuple[int, KeyFile | SSHKeyPair]] = []
    for pair in held:
        if pair.public_data in listed:
            ranked.append((0 if listed[pair.public_data] == first else 1, pair))
        elif not identities_only:
            ranked.append((2, pair))
    for file in files:
        if file.path in in_agent:
            continue
        if file.private:
            ranked.append((0 if file.path == first else 3, file))
        elif file.is_locked:
            ranked.append((4, file))
    return [offer for _, offer in sorted(ranked, key=lambda entry: entry[0])]
