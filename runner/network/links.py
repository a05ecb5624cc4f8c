"""What the probes saw."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..agent.network.dial import Probe
from ..agent.network.listener import Listening
from .addresses import Candidate, Host


@dataclass(frozen=True)
class PairLink:
    """From `source` to `target`, at its `address`. A port that was not tested has no probe.

    Nodes of a cluster that is one machine are `local`, and need none. A link through the SSH tunnel has `via`: the
    nodes that pass it on, and so empty where the two have a login of their own.
    """

    source: str
    target: str
    address: str
    ephemeral: Probe | None = None
    rendezvous: Probe | None = None
    local: bool = False
    bytes_per_second: float | None = None
    via: tuple[str, ...] | None = None

    @property
    def connects(self) -> bool:
        return self.ephemeral is not None and self.ephemeral.outcome == "open"

    @property
    def carries(self) -> bool:
        """Whether ranks could exchange tensors over it."""
        return self.connects and self.ephemeral is not None and self.ephemeral.large is not False

    @property
    def word(self) -> str:
        """The link's state in a word: `open`, `local`, `via ssh`, `untested`, or the worst fault that was seen."""
        if self.via is not None:
            return "via ssh"
        if self.ephemeral is None:
            return "local" if self.local else "untested"
        if not self.carries:
            return "MTU" if self.connects else self.ephemeral.outcome
        return self.rendezvous.outcome if self.rendezvous else "open"

    @property
    def ok(self) -> bool:
        return self.word in ("open", "local", "via ssh")

    @property
    def route(self) -> str:
        """`word`, with the nodes in between, as in `via ssh through attic`."""
        return f"{self.word} through {', '.join(self.via)}" if self.via else self.word

    @property
    def rtt_ms(self) -> float | None:
        seen = [probe.rtt for probe in (self.ephemeral, self.rendezvous) if probe and probe.rtt is not None]
        return round(1000 * min(seen), 3) if seen else None


@dataclass(frozen=True)
class LinkSurvey:
    """All that one round of probes saw. `hosts` are in rank order. `chosen` lacks a node that has no address.

    `tried` holds the links to every address that was dialled, by node and address.
    """

    hosts: Mapping[str, Host]
    listening: Mapping[str, Listening]
    chosen: Mapping[str, Candidate]
    tried: Mapping[tuple[str, str], tuple[PairLink, ...]]

    def inbound(self, node: str) -> tuple[PairLink, ...]:
        return self.tried.get((node, self.chosen[node].ip), ()) if node in self.chosen else ()

    def remote(self, node: str) -> list[PairLink]:
        """The inbound links from other machines."""
        return [link for link in self.inbound(node) if self.hosts[link.source].identity != self.hosts[node].identity]

    @property
    def links(self) -> list[PairLink]:
        return [link for node in self.hosts for link in self.inbound(node)]
