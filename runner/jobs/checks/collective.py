"""A real all-reduce across nodes, in their training Pythons and with a rank's environment."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...agent import codec, commands
from ...agent.layout import base_environment
from ...agent.network.listener import spare_port
from ...agent.spec import NodeSpec, RunSpec
from ...errors import RankdeckError
from ...nodes.cluster import Cluster
from ...rank import all_reduce
from ...tasks import cancel
from ...text import printable

_OUTPUT_KEPT = 1 << 16
_LAST_WORDS_SECONDS = 1.5


@dataclass(frozen=True)
class SizeTiming:
    """`bus_bandwidth` is in bytes a second, as nccl-tests defines it: size / seconds * 2 (n - 1) / n."""

    size: int
    seconds: float
    bus_bandwidth: float


@dataclass(frozen=True)
class RankFailure:
    """`output` is the end of what the rank printed."""

    node: str
    rank: int
    error: str
    output: str


@dataclass(frozen=True)
class Trial:
    """`failures` start with the earliest. `skipped` says why nothing ran. A slow link leaves large sizes out."""

    backend: str
    world_size: int
    timings: tuple[SizeTiming, ...] = ()
    failures: tuple[RankFailure, ...] = ()
    skipped: str | None = None

    @property
    def ok(self) -> bool:
        return not self.failures and not self.skipped


@dataclass(frozen=True)
class News:
    stage: str | None = None
    error: str | None = None
    size: int | None = None
    seconds: float | None = None


def parse_output(output: bytes) -> tuple[list[News], str]:
    """A rank's reports, and the rest of what it printed."""
    news, rest, marker = [], [], all_reduce.MARKER.encode()
    for line in output.splitlines():
        if line.startswith(marker):
            with contextlib.suppress(codec.Malformed):
                news.append(codec.loads(News, line[len(marker) :]))
        elif line:
            rest.append(line.decode(errors="replace"))
    return news, printable("\n".join(rest))


def backend_for(spec: RunSpec) -> str:
    return "nccl" if all(node.gpus for node in spec.nodes) else "gloo"


def ring_share(ranks: int) -> float:
    """How many times its size an all-reduce sends over each link."""
    return 2 * (ranks - 1) / ranks


async def trial_all_reduce(
    cluster: Cluster,
    spec: RunSpec,
    secrets: Mapping[str, Mapping[str, str]],
    backend: str,
    sizes: Sequence[int] = (1 << 20,),
    timeout: float = 120,
) -> Trial:
    """`spec` has its routes. `sizes` are bytes. `timeout` covers everything, torch's import included."""
    places = [(node, local) for node in spec.nodes for local in range(node.nproc)]
    world = len(places)
    if contained := [node.name for node in spec.nodes if node.container]:
        reason = f"torch on {', '.join(contained)} is in a container, which only a run starts."
        return Trial(backend, world, skipped=reason)
    failures: list[RankFailure] = []
    timings: list[SizeTiming] = []

    async def run(rank: int, node: NodeSpec, local: int, port: int) -> None:
        hidden = secrets.get(node.name, {})
        place = {"RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": world, "MASTER_PORT": port}
        env = {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1", **base_environment(node), **hidden}
        env |= {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": spec.nodes[0].address}
        argv = [node.python, "-m", all_reduce.__name__, backend, str(timeout), *map(str, sizes)]
        output, last = b"", commands.Output()
        try:
            # Not in the project folder, which may not exist yet.
            stream = cluster.agent(node.name).stream(commands.run, argv, "/", env, node.python, timeout)
            async with contextlib.aclosing(stream):
                async for last in stream:
                    output = (output + last.data)[-_OUTPUT_KEPT:]
        except RankdeckError as error:
            failures.append(RankFailure(node.name, rank, error.message, ""))
            return
        for secret in filter(None, hidden.values() if last.status else ()):
            output = output.replace(secret.encode(), b"***")
        news, text = parse_output(output)
        if last.status != 0:
            failures.append(RankFailure(node.name, rank, _why(news, text, last, timeout), text[-4000:]))
        elif rank == 0:
            measured = [(each.size, each.seconds) for each in news if each.size and each.seconds]
            timings.extend(SizeTiming(size, seconds, size / seconds * ring_share(world)) for size, seconds in measured)

    try:
        async with contextlib.aclosing(cluster.agent(spec.names[0]).stream(spare_port)) as holding:
            port = await anext(holding)
            tasks = [asyncio.create_task(run(rank, *place, port)) for rank, place in enumerate(places)]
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


def _why(news: Sequence[News], text: str, last: commands.Output, timeout: float) -> str:
    if error := next((each.error for each in news if each.error), None):
        return printable(error).strip().partition("\n")[0]
    stage = printable(next((each.stage for each in reversed(news) if each.stage), "the import of torch"))
    if last.timed_out:
        return f"Still in {stage} after {timeout:g} s"
    how = f"Killed by signal {-last.status}" if last.status and last.status < 0 else f"Exit status {last.status}"
    last_line = text.rpartition("\n")[2]
    return f"{how} in {stage}{f': {last_line}' if last_line else ''}"
