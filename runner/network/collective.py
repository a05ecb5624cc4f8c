"""A real all-reduce across nodes, in their training Pythons or containers, and with a rank's environment."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..agent.base import codec
from ..agent.machine import as_rank, commands
from ..agent.model.layout import base_environment
from ..agent.model.spec import NodeSpec, RunSpec
from ..agent.network.listener import spare_port
from ..config import Job
from ..errors import RankdeckError
from ..nodes.agent import last_output
from ..nodes.cluster import Cluster
from ..rank.probes import all_reduce
from ..reporting import Progress, Report
from ..runs.spec import secret_values
from ..tasks import cancel
from ..text import printable, redact
from .tunnel import tunnel_up

_LAST_WORDS_SECONDS = 1.5


@dataclass(frozen=True)
class SizeTiming:
    """How long an all-reduce of `size` bytes took.

    `bus_bandwidth` is in bytes a second, as nccl-tests defines it: size / seconds * 2 (n - 1) / n.
    """

    size: int
    seconds: float
    bus_bandwidth: float


@dataclass(frozen=True)
class RankFailure:
    """How one rank of a trial failed. `output` is the end of what its node's ranks printed."""

    node: str
    rank: int
    error: str
    output: str


@dataclass(frozen=True)
class Trial:
    """The result of one trial all-reduce.

    `failures` start with the earliest. `skipped` says why nothing ran. On a slow link, large sizes are left out.
    """

    backend: str
    world_size: int
    timings: tuple[SizeTiming, ...] = ()
    failures: tuple[RankFailure, ...] = ()
    skipped: str | None = None

    @property
    def ok(self) -> bool:
        return not self.failures and not self.skipped


@dataclass(frozen=True)
class TrialOutput:
    rank: int
    stage: str | None = None
    error: str | None = None
    size: int | None = None
    seconds: float | None = None
    status: int | None = None


def parse_output(output: bytes) -> tuple[list[TrialOutput], str]:
    """A rank's reports, and the rest of what it printed."""
    lines = (line.decode(errors="replace") for line in output.splitlines())
    rest = "\n".join(line for line in lines if line and not line.startswith(all_reduce.MARKER))
    return codec.reports(TrialOutput, output, all_reduce.MARKER), printable(rest)


def backend_for(spec: RunSpec) -> str:
    return "nccl" if all(node.gpus for node in spec.nodes) else "gloo"


def ring_share(ranks: int) -> float:
    """How many times its size an all-reduce sends over each link."""
    return 2 * (ranks - 1) / ranks


async def try_backends(
    cluster: Cluster,
    spec: RunSpec,
    job: Job,
    backends: Sequence[str],
    report: Report | None = None,
    sizes: Sequence[int] = (1 << 20,),
    timeout: float = 180,
) -> list[Trial]:
    """Run the all-reduce on each of `backends` in turn, until it works on one."""
    secrets = {node: secret_values(cluster.config.nodes[node], job, os.environ) for node in spec.names}
    trials = []
    for backend in dict.fromkeys(backends):
        if report:
            report(Progress(f"Running an all-reduce on {backend}"))
        trials.append(await trial_all_reduce(cluster, spec, secrets, backend, sizes, timeout))
        if trials[-1].ok:
            break
    return trials


async def trial_all_reduce(
    cluster: Cluster,
    spec: RunSpec,
    secrets: Mapping[str, Mapping[str, str]],
    backend: str,
    sizes: Sequence[int] = (1 << 20,),
    timeout: float = 120,
) -> Trial:
    """Time an all-reduce of each of `sizes`, in bytes, over the routes and the tunnel of `spec`.

    `timeout` covers everything, torch's import included.
    """
    world = sum(node.nproc for node in spec.nodes)
    failures: list[RankFailure] = []
    timings: list[SizeTiming] = []

    async def run(node: NodeSpec, port: int) -> None:
        hidden = dict(secrets.get(node.name, {}))
        rank = sum(other.nproc for other in spec.nodes[: spec.names.index(node.name)])
        place = {"RANK": rank, "LOCAL_WORLD_SIZE": node.nproc, "WORLD_SIZE": world, "MASTER_PORT": port}
        env = {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1", **base_environment(node)}
        env |= {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": spec.nodes[0].address}
        argv = [node.python, "-m", all_reduce.__name__, backend, str(timeout), *map(str, sizes)]
        try:
            # Not in the project folder, which may not exist yet.
            stream = cluster.agent(node.name).stream(as_rank.run, node, argv, "/", env, hidden, timeout)
            output, last = await last_output(stream)
        except RankdeckError as error:
            failures.append(RankFailure(node.name, rank, error.message, ""))
            return
        news, text = parse_output(output)
        if last.status != 0:
            rank = next((each.rank for each in news if each.status), rank)
            why = _why([each for each in news if each.rank == rank], text, last, timeout)
            why, text = (redact(words, hidden.values()) for words in (why, text))
            failures.append(RankFailure(node.name, rank, why, text[-4000:]))
        elif rank == 0:
            measured = [(each.size, each.seconds) for each in news if each.rank == 0 and each.size and each.seconds]
            timings.extend(SizeTiming(size, seconds, size / seconds * ring_share(world)) for size, seconds in measured)

    try:
        async with (
            tunnel_up(cluster, spec.tunnel),
            contextlib.aclosing(cluster.agent(spec.names[0]).stream(spare_port)) as holding,
        ):
            port = await anext(holding)
            tasks = [asyncio.create_task(run(node, port)) for node in spec.nodes]
            try:
                for finished in asyncio.as_completed(tasks):
                    await finished
                    if failures:
                        # The others would wait for the failed rank until their time is up.
                        await asyncio.wait(tasks, timeout=_LAST_WORDS_SECONDS)
                        break
            finally:
                await cancel(tasks)
    except RankdeckError as error:
        failures.append(RankFailure(spec.names[0], 0, error.message, ""))
    return Trial(backend, world, tuple(timings), tuple(failures))


def _why(news: Sequence[TrialOutput], text: str, last: commands.Output, timeout: float) -> str:
    if error := next((each.error for each in news if each.error), None):
        return printable(error).strip().partition("\n")[0]
    stage = printable(next((each.stage for each in reversed(news) if each.stage), "the import of torch"))
    if last.timed_out:
        return f"Still in {stage} after {timeout:g} s"
    status = next((each.status for each in news if each.status), last.status or 0)
    how = f"Killed by signal {-status}" if status < 0 else f"Exit status {status}"
    last_line = text.rpartition("\n")[2]
    return f"{how} in {stage}{f': {last_line}' if last_line else ''}"
