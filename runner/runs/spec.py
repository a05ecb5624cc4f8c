"""Config and the nodes' facts in, a run's spec out. Pure."""

import dataclasses
import random
import time
from collections.abc import Mapping, Sequence

from ..agent.model.readings import Gpu
from ..agent.model.spec import NodeSpec, RunSpec
from ..config import Config, Job, Node, is_secret
from ..config.model import TRAINER_MODULE
from ..errors import UsageError
from ..nodes.snapshot import NodeState

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_DISTINCT_IDS = 5000


def new_run_ids(now: float, count: int, known: Sequence[str]) -> list[str]:
    """Ids whose last four digits differ from each other's and the newest `known` runs', as users type only those."""
    taken = {run[-4:] for run in known[:_DISTINCT_IDS]}
    drawn = (f"{number:04x}" for number in random.SystemRandom().sample(range(1 << 16), count + len(taken)))
    ends = [end for end in drawn if end not in taken][:count]
    return [f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{end}" for end in ends]


def build_spec(
    config: Config, job: Job, states: Sequence[NodeState], run: str, created: float, args: Sequence[str] = ()
) -> RunSpec:
    """The spec of a new run of `job`. `states` are its nodes in rank order, online and with their Python found."""
    gpus, transport = _assign_gpus(config, job, states), _nccl_transport(config, job, states)
    nodes = (_node_spec(config.nodes[state.name], job, state, gpus[state.name], transport) for state in states)
    return RunSpec(
        id=run,
        project=config.name,
        job=job.name,
        created=created,
        command=(*job.command, *args),
        args=tuple(args),
        nodes=tuple(nodes),
        launcher=job.launcher,
        port=job.port,
        stop_grace=job.stop_grace,
        restarts=job.restarts,
        min_nodes=min(job.min_nodes or len(states), len(states)),
        node_timeout=job.node_timeout,
        stall_timeout=job.stall_timeout,
        on_finish=job.on_finish,
        on_event=job.on_event,
        shared=job.shared,
        resume=job.resume,
        inputs=job.inputs,
        warm=job.warm,
        gpu_memory=job.gpu_memory,
    )


def with_routes(spec: RunSpec, routes: Mapping[str, tuple[str, str]]) -> RunSpec:
    """`spec` with each node's training address and interface filled in."""
    nodes = [dataclasses.replace(n, address=routes[n.name][0], interface=routes[n.name][1]) for n in spec.nodes]
    return dataclasses.replace(spec, nodes=tuple(nodes))


def on_each_gpu(node: NodeSpec) -> tuple[NodeSpec, ...]:
    """`node` with a single rank, once for each of its GPUs."""
    if not node.gpus:
        return (dataclasses.replace(node, nproc=1),)
    visible = node.env[VISIBLE_GPUS].split(",") if VISIBLE_GPUS in node.env else node.gpus
    return tuple(
        dataclasses.replace(node, nproc=1, gpus=(gpu,), env={**node.env, VISIBLE_GPUS: number.strip()})
        for gpu, number in zip(node.gpus, visible, strict=False)
    )


def secret_values(node: Node, job: Job, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that travel outside the spec. A `pass_env` name that is not set here is left out."""
    written = {name: value for name, value in _settings(node, job).items() if is_secret(name, value)}
    return written | {name: environ[name] for name in job.pass_env if name in environ}


def _settings(node: Node, job: Job) -> dict[str, str]:
    """The variables that cluster.toml sets. A job's `env` wins over a node's."""
    return {**node.env, **job.env}


def _node_spec(
    node: Node, job: Job, state: NodeState, gpus: tuple[str, ...] | None, transport: dict[str, str]
) -> NodeSpec:
    assert state.machine and state.python
    settings, container = _settings(node, job), job.container or node.container
    if "CUDA_DEVICE_ORDER" not in settings:
        settings = _visible_by_number(state, gpus) | settings
    settings = transport | settings
    if job.compress:
        settings["RANKDECK_COMPRESS"] = job.compress
    # The built-in trainer balances by itself.
    if job.balance and job.command[:2] != ("-m", TRAINER_MODULE):
        settings["RANKDECK_BALANCE"] = "1"
    secret_names = [name for name, value in settings.items() if is_secret(name, value)]
    return NodeSpec(
        name=node.name,
        python=(node.python or "python3") if container else state.python.path,
        workdir=state.machine.workdir,
        nproc=node.nproc or len(gpus or ()) or 1,
        gpus=gpus,
        env={name: value for name, value in settings.items() if not is_secret(name, value)},
        secret_names=tuple(dict.fromkeys([*secret_names, *job.pass_env])),
        container=container,
        on_boot=node.on_boot,
    )


def _visible_by_number(state: NodeState, gpus: tuple[str, ...] | None) -> dict[str, str]:
    """CUDA_VISIBLE_DEVICES with nvidia-smi's numbers, as Jetson's torch and parts of DeepSpeed cannot read UUIDs.

    Where a GPU is lost, CUDA may number the others differently, and then the UUIDs stay.
    """
    numbers = {_identifier(gpu): str(gpu.index) for gpu in state.gpus}
    if not gpus or any(gpu.error for gpu in state.gpus):
        return {}
    return {VISIBLE_GPUS: ",".join(numbers.get(gpu, gpu) for gpu in gpus)}


def _nccl_transport(config: Config, job: Job, states: Sequence[NodeState]) -> dict[str, str]:
    """Keep NCCL to sockets where only some nodes can use RDMA: each rank picks for itself, and a mix cannot connect."""
    nodes = [config.nodes[state.name] for state in states]
    if any("NCCL_NET" in _settings(node, job) for node in nodes):
        return {}
    # Containers are not given the RDMA devices.
    has_rdma = {
        bool(state.machine and state.machine.rdma and not (job.container or node.container))
        for node, state in zip(nodes, states, strict=True)
    }
    return {"NCCL_NET": "Socket"} if len(has_rdma) > 1 else {}


def _identifier(gpu: Gpu) -> str:
    return gpu.uuid or str(gpu.index)


def _named_gpus(config: Config, job: Job, state: NodeState) -> tuple[str, ...] | None:
    """The GPUs that cluster.toml gives the node, if it does."""
    node = config.nodes[state.name]
    known: dict[int | str, str] = {key: _identifier(gpu) for gpu in state.gpus for key in (gpu.index, _identifier(gpu))}
    if (visible := _settings(node, job).get(VISIBLE_GPUS)) is not None:
        words = [word.strip() for word in visible.split(",") if word.strip() not in ("", "-1")]
        return tuple(known.get(int(word), word) if word.isdecimal() else word for word in words)
    if node.gpus is None:
        return None
    if missing := [gpu for gpu in node.gpus if gpu not in known]:
        present = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in state.gpus) or "none"
        raise UsageError(
            f"{config.path}: `nodes.{node.name}.gpus` names GPU {missing[0]}, which {node.name} does not have.",
            f"Its GPUs: {present}. Correct the key, or run `rankdeck doctor` if a GPU is missing.",
        )
    return tuple(known[gpu] for gpu in node.gpus)


def _assign_gpus(config: Config, job: Job, states: Sequence[NodeState]) -> dict[str, tuple[str, ...] | None]:
    """Each node's GPUs. Nodes on one machine get separate ones; where there are too few, they use the CPU."""
    assigned = {state.name: _named_gpus(config, job, state) for state in states}
    machines: dict[str, list[NodeState]] = {}
    for state in states:
        assert state.machine
        machines.setdefault(state.machine.identity, []).append(state)
    for neighbours in machines.values():
        taken = {gpu for state in neighbours for gpu in assigned[state.name] or ()}
        free = [_identifier(gpu) for gpu in neighbours[0].gpus if _identifier(gpu) not in taken]
        unassigned = [config.nodes[state.name] for state in neighbours if assigned[state.name] is None]
        if not unassigned or not neighbours[0].gpus:
            continue
        if len(neighbours) == 1:
            assigned[unassigned[0].name] = tuple(free)
            continue
        spare = len(free) - sum(node.nproc or 1 for node in unassigned)
        bonus = spare // max(1, sum(node.nproc is None for node in unassigned))
        for node in unassigned:
            count = 0 if spare < 0 else node.nproc or 1 + bonus
            assigned[node.name], free = tuple(free[:count]), free[count:]
    return assigned
