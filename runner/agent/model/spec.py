"""What a run is to do. Every keeper of the run holds the same spec, and it holds no secret."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .tunnel_plan import TunnelPlan

FORMAT = 1
Launcher = Literal["torchrun", "env", "mpirun", "node"]


@dataclass(frozen=True)
class NodeSpec:
    """`gpus` is the value for CUDA_VISIBLE_DEVICES, or None to leave it alone.

    A node with no GPU holds its machine's `slot` instead, which is 0 unless several nodes are one machine.
    The last three fields are filled in during the launch, once the network has been tested.
    """

    name: str
    python: str
    workdir: str
    nproc: int = 1
    gpus: tuple[str, ...] | None = None
    env: dict[str, str] = field(default_factory=dict)
    secret_names: tuple[str, ...] = ()
    container: str | None = None
    slot: int = 0
    on_boot: bool = False
    address: str = ""
    interface: str = ""
    keeper_port: int = 0

    @property
    def used_gpus(self) -> tuple[str, ...]:
        """The GPUs that have a rank."""
        return (self.gpus or ())[: self.nproc]


@dataclass(frozen=True)
class Label:
    """What tells a run from others of its job. `dirty` says that the project's files differed from `commit`.

    `settings` are its values in the `sweep`. A queued run has the id of its frozen `code`, and `retry_of` is the run
    that it repeats. One that is `spread` takes any one GPU of its job's nodes. `at_once` limits its sweep.
    `origin` is the run whose output its folder starts with.
    """

    name: str | None = None
    commit: str | None = None
    dirty: bool = False
    sweep: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    retry_of: str | None = None
    origin: str | None = None
    code: str | None = None
    spread: bool = False
    at_once: int | None = None


@dataclass(frozen=True)
class RunSpec:
    """A run that is restarted, resumed or requeued keeps its `id`, and gets a new `generation` of keepers.

    A restart repeats what the user gave beyond the job: the `args` that end `command`, and the `chosen` nodes.
    `tunnel` is filled in with the nodes' addresses.
    A `queued` run goes through the nodes' queues, and each node's `workdir` is a folder of that run's own. It has no
    operator to give the Go, so `first_attempt` says which number its attempts start from.
    `resume` are the words to append once the run has a save. The first attempt of this generation begins with empty
    shared paths if it is `fresh`, or from the earlier save `from_save`.
    `imports` are the script's leading import statements, if the operator has the script.
    """

    id: str
    project: str
    job: str
    created: float
    command: tuple[str, ...]
    nodes: tuple[NodeSpec, ...]
    args: tuple[str, ...] = ()
    chosen: tuple[str, ...] = ()
    generation: int = 1
    first_attempt: int = 1
    launcher: Launcher = "torchrun"
    port: int | None = None
    stop_grace: float = 10
    restarts: int = 0
    min_nodes: int = 1
    node_timeout: float = 60
    stall_timeout: float | None = None
    on_finish: str | None = None
    on_event: str | None = None
    shared: tuple[str, ...] = ()
    resume: tuple[str, ...] = ()
    fresh: bool = False
    from_save: int | None = None
    inputs: tuple[str, ...] = ()
    warm: bool = True
    imports: tuple[str, ...] | None = None
    gpu_memory: int | None = None
    label: Label = field(default_factory=Label)
    queued: bool = False
    tunnel: TunnelPlan | None = None
    format: int = FORMAT

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.nodes)

    def node(self, name: str) -> NodeSpec:
        return next(node for node in self.nodes if node.name == name)


def is_quorum(group: Collection[str], nodes: Sequence[str]) -> bool:
    """More than half of `nodes`, or half including the first. Any two quorums share a node."""
    twice = 2 * sum(node in group for node in nodes)
    return twice > len(nodes) or (twice == len(nodes) and nodes[0] in group)
