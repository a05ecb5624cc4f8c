"""The keys that act on one node, in the grid and in its own pane."""

from ...runner.errors import RankdeckError
from .view import View

_SSH_FAILED = 255


class NodeKeys(View):
    @property
    def node_name(self) -> str | None:
        raise NotImplementedError

    async def action_shell(self) -> None:
        from ...runner.jobs.shell import shell_argv

        if name := self.node_name:
            argv = shell_argv(self.deck.cluster.config, name)
            status = await self.app.hand_over(argv, f"A shell on {name}. `exit` returns to rankdeck.")
            if status == _SSH_FAILED and argv[0] == "ssh":
                raise RankdeckError(f"ssh did not get a shell on {name}.", "Its message shows when you quit.")

    def action_reconnect(self) -> None:
        if name := self.node_name:
            self.deck.cluster.retry(name)
            self.app.tell(f"{name} is online" if self.deck.nodes[name].online else f"Connecting to {name}")
