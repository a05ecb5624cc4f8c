"""Runs a command on the nodes, or opens a shell on one, in the project's folder and with its Python."""

import contextlib
import dataclasses
import hashlib
import os
import posixpath
import re
import shlex
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..agent.machine import as_rank
from ..agent.model.layout import base_environment
from ..agent.model.spec import NodeSpec
from ..agent.sync.store import create_workdir
from ..config import Config, Job
from ..config.target import ssh_argv
from ..errors import RankdeckError, UsageError
from ..nodes.cluster import Cluster
from ..reporting import Progress, Report
from ..runs.spec import build_spec, secret_values
from ..tasks import on_each
from ..text import printable

_PLAIN_WORD = re.compile(r"[\w@%+:,./-]+")
_LONGEST_LINE = 1 << 20
_IN_MEMORY = 1 << 16
# The node's login shell may be any, so it is only asked to start sh.
_ENTER = (
    'cd "$1" 2>/dev/null; export RANKDECK_BIN="${2:+$2:}"; PATH="$RANKDECK_BIN$PATH"; '
    'case $SHELL in */bash) exec "$SHELL" -lc "$3";; esac; exec "${SHELL:-sh}" -l'
)
# Debian's /etc/profile replaces PATH, and conda's lines in .bashrc put its own Python first. So bash sets it last.
_BASH = """exec "$SHELL" --rcfile <(echo '[ -r ~/.bashrc ] && . ~/.bashrc; PATH=$RANKDECK_BIN$PATH')"""


class Lines:
    """Turns a stream of bytes into whole lines. Of a line that redraws itself with \\r, the last state is kept."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit, self._open = emit, b""

    def feed(self, data: bytes) -> None:
        whole, newline, self._open = (self._open + data).rpartition(b"\n")
        if newline:
            self._show(whole)
        if len(self._open) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        if self._open:
            self._show(self._open)
        self._open = b""

    def _show(self, data: bytes) -> None:
        lines = data.decode(errors="replace").split("\n")
        self._emit(printable("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)))


class ExecResult:
    """One node's output, which moves to a file as it grows. `status` is None until the command has ended."""

    def __init__(self) -> None:
        self.status: int | None = None
        self.error: RankdeckError | None = None
        self._digest = hashlib.sha256()
        self._output = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115

    def keep(self, data: bytes) -> None:
        self._digest.update(data)
        try:
            self._output.write(data)
        except OSError as error:
            raise RankdeckError(
                f"Cannot keep the output in {tempfile.gettempdir()}: {error.strerror}.",
                "Send it to a file on the node instead.",
            ) from None

    def output(self) -> Iterator[bytes]:
        self._output.seek(0)
        return iter(lambda: self._output.read(_IN_MEMORY), b"")

    def close(self) -> None:
        self._output.close()

    @property
    def key(self) -> tuple[bytes, str]:
        return self._digest.digest(), self.verdict

    @property
    def verdict(self) -> str:
        """Empty for a success."""
        if self.status is None:
            return "failed" if self.error else "interrupted"
        if self.status < 0:
            names = {number.value: number.name for number in signal.Signals}
            return f"killed by {names.get(-self.status, f'signal {-self.status}')}"
        return f"exit {self.status}" if self.status else ""


def command_line(words: Sequence[str]) -> list[str]:
    """Several words are passed as they are. One word that is more than a name goes to the shell, as with ssh."""
    if not words or not words[0].strip():
        raise UsageError("There is no command to run.", "Put it after `--`: rankdeck exec -- nvidia-smi")
    return ["sh", "-c", words[0]] if len(words) == 1 and not _PLAIN_WORD.fullmatch(words[0]) else list(words)


class Execution:
    """`outcomes` fill in while `run` runs, so that an interrupted caller can still show them.

    With `contained`, the command runs in the container that `job` would have on the node, if any.
    """

    def __init__(
        self, words: Sequence[str], nodes: Iterable[str], job: Job | None = None, contained: bool = False
    ) -> None:
        self._argv = command_line(words)
        self._contained = contained
        self._job = job or Job("exec", (), ())
        self.outcomes = {node: ExecResult() for node in nodes}

    def close(self) -> None:
        for outcome in self.outcomes.values():
            outcome.close()

    async def run(self, cluster: Cluster, report: Report, watch: Callable[[bytes], None] | None = None) -> None:
        """With `watch`, the output goes there as it comes, and is not kept. Cancelling ends the commands."""
        running = list(self.outcomes)

        async def on_node(node: str) -> None:
            outcome = self.outcomes[node]
            try:
                outcome.status = await self._run_on(cluster, node, watch or outcome.keep)
            except RankdeckError as error:
                outcome.error = error
            running.remove(node)
            if running:
                report(Progress(f"Waiting for {', '.join(running)}", 1 - len(running) / len(self.outcomes)))

        if not watch:
            report(Progress(f"Running on {', '.join(running)}"))
        await on_each(self.outcomes, on_node)

    async def _run_on(self, cluster: Cluster, node: str, sink: Callable[[bytes], None]) -> int:
        await cluster.await_first_contact([node])
        agent, workdir = cluster.agent(node), cluster.config.workdir(node)
        await agent.call(create_workdir, workdir)
        host_python = await cluster.python(node)
        spec = self._spec(cluster, node)
        if not self._contained:
            spec = dataclasses.replace(spec, container=None, python=host_python.path)
        settings = {"RANKDECK_NODE": node, **base_environment(spec)}
        secrets = secret_values(cluster.config.nodes[node], self._job, os.environ)
        stream = agent.stream(as_rank.run, spec, self._argv, spec.workdir, settings, secrets)
        async with contextlib.aclosing(stream):
            async for item in stream:
                sink(item.data)
                if item.status is not None:
                    return item.status
        raise RankdeckError(f"{node} did not say how the command ended.")

    def _spec(self, cluster: Cluster, node: str) -> NodeSpec:
        config, states = cluster.config, [cluster.nodes[node]]
        job = self._job if node in self._job.nodes else dataclasses.replace(self._job, container=None)
        try:
            return build_spec(config, job, states, "exec", 0).nodes[0]
        except UsageError:
            # A GPU that cluster.toml names may be missing; finding out why is what this command is for.
            nodes = {node: dataclasses.replace(config.nodes[node], gpus=None)}
            return build_spec(dataclasses.replace(config, nodes=nodes), job, states, "exec", 0).nodes[0]

    def folded(self) -> list[tuple[list[str], ExecResult]]:
        """The nodes whose output and end are equal, in the order of each group's first."""
        groups: dict[tuple[bytes, str], tuple[list[str], ExecResult]] = {}
        for node, outcome in self.outcomes.items():
            groups.setdefault(outcome.key, ([], outcome))[0].append(node)
        return list(groups.values())


def shell_argv(config: Config, name: str, python: str | None = None) -> list[str]:
    """With `python`, the path of the node's training Python, that one's folder comes first on PATH."""
    node, folder = config.nodes[name], config.workdir(name)
    # A login starts in the home folder.
    folder = "." if folder == "~" else folder.removeprefix("~/")
    enter = ["sh", "-c", _ENTER, "sh", folder, posixpath.dirname(python or ""), _BASH]
    if node.local:
        return enter
    try:
        program, *arguments = ssh_argv(node.target, node.identity_file)
    except ValueError as error:
        raise UsageError(f"The host of {name} is not valid: {error}.") from None
    return [program, "-t", *arguments, shlex.join(enter)]
