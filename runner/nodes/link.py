"""What the rest of rankdeck needs from a way to reach a node, and how that can fail."""

from typing import Literal, Protocol

from ..errors import RankdeckError

DownReason = Literal[
    "name",
    "refused",
    "time-out",
    "no route",
    "login",
    "host key",
    "name taken",
    "ssh config",
    "no Python",
    "Windows",
    "not Linux",
    "lost",
]


class NodeDown(RankdeckError):
    """A node cannot be used. `reason` fits in a table cell; the message tells the rest."""

    def __init__(self, reason: DownReason, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.reason: DownReason = reason


class Prompter(Protocol):
    """Asks the user. One question is put at a time."""

    async def secret(self, question: str) -> str | None:
        """A password or passphrase, or None if the user declines."""

    async def trust(self, host: str, fingerprint: str) -> bool:
        """Whether to accept and remember a host key that is not yet known."""


class Channel(Protocol):
    """The standard streams of one command on a node."""

    async def read(self) -> bytes:
        """Some of its standard output, or b"" once the command or the connection has ended."""

    def write(self, data: bytes) -> None: ...

    async def drain(self) -> None:
        """Wait until more may be written. Raises ConnectionError once the channel is gone."""

    async def errors(self) -> str:
        """The end of what it wrote to standard error."""

    def close(self) -> None: ...


class Link(Protocol):
    """An open connection to a node."""

    @property
    def address(self) -> str | None:
        """The IP address at which the node answered, if it was dialled directly."""

    @property
    def port(self) -> int | None:
        """The port that goes with `address`."""

    @property
    def host_key(self) -> str | None:
        """The public key by which the node proved itself, as a line of OpenSSH. None for this machine."""

    @property
    def is_windows(self) -> bool:
        """Whether Windows' own sshd answered."""

    async def shell(self) -> Channel:
        """Start `sh -s`, a command line that every login shell reads the same way."""

    async def forward(self, port: int) -> int:
        """Make the node's loopback `port` reachable on this machine's loopback; returns the port here."""

    def close(self) -> None: ...
