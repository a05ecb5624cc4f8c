"""The user's keys, in the order to offer them. A passphrase is asked only once a server wants the key."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import asyncssh
from asyncssh import SSHCertificate, SSHKey, SSHKeyPair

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
    private: SSHKey | None
    public: SSHKey | None
    """None for an encrypted key in an old format with no .pub file beside it."""

    @classmethod
    def read(cls, path: str) -> "KeyFile | None":
        if (data := load(path, bytes)) is None:
            return None
        private = load(path, _private_key)
        return cls(path, data, private, private or load(path, _public_key) or load(f"{path}.pub", _public_key))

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


class _FilePair(SSHKeyPair):
    """Made for one connection, as asyncssh stores the agreed signature type in it."""

    def __init__(self, file: KeyFile, key: SSHKey, certificate: SSHCertificate | None, unlock: Unlock):
        kinds = key.sig_algorithms
        super().__init__(key.algorithm, key.algorithm, kinds, kinds, key.public_data, None, certificate)
        self._file = file
        self._unlock = unlock

    async def sign_async(self, data: bytes) -> bytes:
        if not (key := self._file.private or await self._unlock(self._file)):
            raise ValueError("the key stays locked")  # asyncssh goes on to the next one
        return key.sign(data, self.sig_algorithm)


def file_pairs(file: KeyFile, key: SSHKey, certificates: tuple[str, ...], unlock: Unlock) -> list[SSHKeyPair]:
    """The key with each certificate for it, then on its own."""
    found = (load(path, _certificate) for path in (*certificates, f"{file.path}-cert.pub"))
    fitting = [each for each in found if each and each.key.public_data == key.public_data]
    return [_FilePair(file, key, certificate, unlock) for certificate in (*fitting, None)]


async def agent_pairs(agent: asyncssh.SSHAgentClient) -> list[SSHKeyPair]:
    """None of them if the agent is gone or stuck: the key files may still do."""
    with contextlib.suppress(ValueError, asyncio.TimeoutError):
        return list(await asyncio.wait_for(agent.get_keys(), 3))
    return []


def in_order(
    files: list[KeyFile], held: list[SSHKeyPair], first: str | None, identities_only: bool
) -> list[KeyFile | SSHKeyPair]:
    """Servers allow few tries, so likely keys lead. Those that need a passphrase come last."""
    listed = {file.public.public_data: file.path for file in files if file.public}
    in_agent = {listed[pair.public_data] for pair in held if pair.public_data in listed}
    ranked: list[tuple[int, KeyFile | SSHKeyPair]] = []
    for pair in held:
        if pair.public_data in listed:
            ranked.append((0 if listed[pair.public_data] == first else 1, pair))
        elif not identities_only:
            ranked.append((2, pair))
    for file in files:
        if file.private:
            ranked.append((0 if file.path == first else 3, file))
        elif file.is_locked and file.path not in in_agent:
            ranked.append((4, file))
    return [offer for _, offer in sorted(ranked, key=lambda entry: entry[0])]
