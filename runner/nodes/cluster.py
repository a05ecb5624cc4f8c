"""The live state of every node, and the way to each node's agent."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from ..agent.base.clock import in_time
from ..agent.model.readings import Machine, Python
from ..agent.model.record import Record
from ..config import Config, Node
from ..errors import RankdeckError
from . import ownership
from .agent import Agent
from .link import Link, NodeDown, Prompter
from .local import LocalLink, can_be_a_node
from .session import Session, SessionSettings
from .snapshot import NodeState

if TYPE_CHECKING:
    from .ssh.dialer import SshDialer

RECENT_RUNS = 50


class Cluster:
    """Connects to all nodes at once on `async with`, and keeps reconnecting until it is left.

    `history` is how many ended runs each node reports; None is all. Live runs are always reported.
    A `dialer` is borrowed from another cluster, with its prompter and what the user has answered, and stays open.
    """

    def __init__(
        self,
        config: Config,
        prompter: Prompter | None = None,
        history: int | None = RECENT_RUNS,
        dialer: "SshDialer | None" = None,
    ) -> None:
        self.config = config
        self._prompter, self._history = prompter, history
        self._dialer, self._owns_dialer = dialer, dialer is None
        self._sessions: dict[str, Session] = {}
        self._listeners: list[Callable[[], None]] = []

    async def __aenter__(self) -> "Cluster":
        await self.reload(self.config)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.gather(*(session.close() for session in self._sessions.values()))
        if self._dialer and self._owns_dialer:
            self._dialer.close()
        # Transports close on the loop's next turn.
        await asyncio.sleep(0)

    async def reload(self, config: Config) -> None:
        """Follow an edited config. Nodes whose settings are unchanged keep their connection."""
        self.config, previous = config, self._sessions
        self._sessions = {}
        for name, node in config.nodes.items():
            settings = SessionSettings(node, config.name, config.workdir(name))
            if name in previous and previous[name].settings == settings:
                self._sessions[name] = previous.pop(name)
            else:
                self._sessions[name] = Session(settings, self._connect, self._notify, self._history, self._admit)
        self._notify()
        await asyncio.gather(*(session.close() for session in previous.values()))

    @property
    def dialer(self) -> "SshDialer":
        if self._dialer is None:
            # Imported late: a cluster of local nodes need not pay for asyncssh.
            from .ssh.dialer import SshDialer

            self._dialer = SshDialer(self._prompter)
        return self._dialer

    async def _admit(self, agent: Agent) -> None:
        await ownership.check(agent, self.config)

    async def _connect(self, node: Node) -> Link:
        if not node.local:
            return await self.dialer.connect(node.target, node.identity_file, node.name)
        if not can_be_a_node():
            message = f"{node.name} is this machine, which does not run Linux and so cannot be a node."
            raise NodeDown(
                "not Linux",
                message,
                "It can control Linux and WSL2 machines: name only those, in cluster.toml or to `rankdeck init`.",
            )
        return LocalLink()

    @property
    def nodes(self) -> dict[str, NodeState]:
        """A snapshot of every node, in the config's order."""
        return {name: session.state for name, session in self._sessions.items()}

    def records(self) -> Iterator[tuple[str, Record]]:
        """Every known record, with the node that reported it. An offline node's are as last seen."""
        for name, session in self._sessions.items():
            for record in session.records.values():
                yield name, record

    def _session(self, node: str) -> Session:
        if node not in self._sessions:
            raise RankdeckError(f"{node} is no longer in cluster.toml.")
        return self._sessions[node]

    def agent(self, node: str) -> Agent:
        """The node's agent. Raises NodeDown, with the reason, unless the node is online."""
        return self._session(node).agent

    def link(self, node: str) -> Link:
        session = self._session(node)
        assert session.agent and session.link
        return session.link

    def machine(self, node: str) -> Machine:
        session = self._session(node)
        assert session.agent and session.state.machine
        return session.state.machine

    async def python(self, node: str, refresh: bool = False) -> Python:
        """Look for the node's training Python. A search that is under way is shared, except with `refresh`."""
        return await self._session(node).python(refresh)

    def retry(self, node: str) -> None:
        """Reconnect now, asking again for whatever the user declined."""
        if self._dialer:
            self._dialer.forget_refusals()
        self._session(node).retry()

    @contextlib.contextmanager
    def listening(self, listener: Callable[[], None]) -> Iterator[None]:
        """Call `listener` after every change. That is often, so it should only take note."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def _notify(self) -> None:
        for listener in self._listeners:
            listener()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `condition` holds. False if it still does not after `timeout` seconds."""
        changed = asyncio.Event()

        async def wait() -> None:
            while not condition():
                changed.clear()
                await changed.wait()

        with self.listening(changed.set), contextlib.suppress(asyncio.TimeoutError):
            await in_time(wait(), timeout)
        return bool(condition())

    async def await_first_contact(self, nodes: Iterable[str] | None = None, timeout: float | None = None) -> None:
        """Wait until each of `nodes`, or all, is either online or known to be down."""
        names = None if nodes is None else {self._session(name).state.name for name in nodes}

        def connecting() -> bool:
            # Looked up each time, as an edited config replaces sessions meanwhile.
            states = (session.state for session in self._sessions.values())
            return any(state.connecting and (names is None or state.name in names) for state in states)

        await self.until(lambda: not connecting(), timeout)
