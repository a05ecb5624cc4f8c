"""Turns a spec, an attempt's members and its number into one node's ranks, environment and command. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .spec import NodeSpec, RunSpec
from .tunnel_plan import INTERFACE, rank_environment

PLACEHOLDERS = ("master_addr", "master_port", "node_rank", "nnodes", "nproc", "world_size", "run")
SHELLS = ("bash", "sh", "zsh")


@dataclass(frozen=True)
class Placement:
    """`argv` is the launcher's command line, which ends with `command`, the user's own words."""

    node_rank: int
    ranks: tuple[int, ...]
    world_size: int
    command: tuple[str, ...]
    argv: tuple[str, ...]
    env: dict[str, str]


def base_environment(node: NodeSpec) -> dict[str, str]:
    """The variables that are the same in every attempt. They are set before torch is imported."""
    environment = {"PYTHONUNBUFFERED": "1"}
    if node.gpus is not None:
        # With this order, CUDA numbers the GPUs as nvidia-smi does. `node.env` usually names them by number.
        environment |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(node.gpus)}
    if node.interface == INTERFACE:
        return environment | node.env | rank_environment(node.address)
    if node.interface:
        # Gloo wants the bare name. NCCL matches prefixes unless the name follows `=`.
        environment |= {"GLOO_SOCKET_IFNAME": node.interface, "NCCL_SOCKET_IFNAME": f"={node.interface}"}
        environment["NCCL_SOCKET_FAMILY"] = "AF_INET6" if ":" in node.address else "AF_INET"
    return environment | node.env


def launcher_environment(node: NodeSpec) -> dict[str, str]:
    """What a launcher starts with. The addresses come later, with the order to start."""
    return base_environment(replace(node, interface=""))


def place(
    spec: RunSpec, name: str, members: Sequence[str], attempt: int, port: int, callers: Sequence[str] = ()
) -> Placement:
    """`callers` are further addresses from which the run's nodes may connect."""
    node, group = spec.node(name), [spec.node(member) for member in members]
    node_rank, master = members.index(name), group[0].address
    first = sum(member.nproc for member in group[:node_rank])
    world_size = sum(member.nproc for member in group)
    values = {"master_addr": master, "master_port": str(port), "node_rank": str(node_rank)}
    sizes = {"nnodes": str(len(group)), "nproc": str(node.nproc), "world_size": str(world_size)}
    command = spec.command
    for key, value in {**values, **sizes, "run": spec.id}.items():
        command = tuple(word.replace(f"{{{{{key}}}}}", value) for word in command)
    env = {"NNODES": str(len(group)), "NPROC_PER_NODE": str(node.nproc)}
    # With one rank on each node, a program for each rank is also a program for each node.
    if spec.launcher == "node" or (spec.launcher == "env" and not runs_in_python(spec) and world_size == len(group)):
        env |= _for_own_launcher(node, node_rank, len(group), master, port)
    env |= base_environment(node) | {key.upper(): value for key, value in values.items()}
    guests = node.env.get("RANKDECK_ADMIT", "").replace(",", " ").split()
    admitted = [*(each.address for each in spec.nodes), *callers, *guests]
    env |= {
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(node.nproc),
        "TORCHELASTIC_RESTART_COUNT": str(attempt - 1),
        "RANKDECK_RUN": spec.id,
        "RANKDECK_NODE": name,
        "RANKDECK_ADMIT": " ".join(dict.fromkeys(filter(None, admitted))),
    }
    if spec.launcher == "torchrun":
        launcher = _torchrun(spec, node, node_rank, len(group), master, port)
    elif spec.launcher == "mpirun":
        launcher = _mpirun(group)
    else:
        launcher = ()
    interpreter = (node.python,) if spec.launcher != "torchrun" and runs_in_python(spec) else ()
    ranks = tuple(range(first, first + node.nproc))
    return Placement(node_rank, ranks, world_size, command, (*launcher, *interpreter, *command), env)


def is_python_command(command: Sequence[str]) -> bool:
    """Whether `command` is a script or module for the node's Python, and not a program of its own."""
    return command[0] == "-m" or command[0].endswith(".py")


def named_file(command: Sequence[str]) -> str | None:
    """The script or program that `command` starts, unless that is a module or is looked up on PATH."""
    if command[0] in SHELLS:
        command = [word for word in command[1:] if not word.startswith("-")] if "-c" not in command[:3] else []
        return command[0] if command and command[0].endswith(".sh") else None
    return command[0] if "/" in command[0] or command[0].endswith((".py", ".sh")) else None


def runs_in_python(spec: RunSpec) -> bool:
    return is_python_command(spec.command)


def _for_own_launcher(node: NodeSpec, node_rank: int, nodes: int, master: str, port: int) -> dict[str, str]:
    """The variables that place a torchrun which the job's program starts. `PET_X` is the default of its flag `--x`."""
    return {
        "PET_NNODES": str(nodes),
        "PET_NPROC_PER_NODE": str(node.nproc),
        "PET_NODE_RANK": str(node_rank),
        "PET_MASTER_ADDR": _bracketed(master),
        "PET_MASTER_PORT": str(port),
        "PET_LOCAL_ADDR": node.address,
        # Without this, LLaMA-Factory starts no torchrun on a node with one GPU.
        "FORCE_TORCHRUN": "1",
    }


def _bracketed(address: str) -> str:
    return f"[{address}]" if ":" in address else address


def _torchrun(spec: RunSpec, node: NodeSpec, node_rank: int, nodes: int, master: str, port: int) -> tuple[str, ...]:
    return (
        *(node.python, "-m", "torch.distributed.run"),
        f"--nnodes={nodes}",
        f"--nproc-per-node={node.nproc}",
        f"--node-rank={node_rank}",
        f"--master-addr={_bracketed(master)}",
        f"--master-port={port}",
        f"--local-addr={node.address}",
        f"--rdzv-id={spec.id}",
        "--max-restarts=0",
        *([] if runs_in_python(spec) else ["--no-python"]),
        "--",
    )


def _mpirun(group: Sequence[NodeSpec]) -> tuple[str, ...]:
    # Names of our own making: mpirun takes any host that it can resolve to this machine for the local one.
    hosts = ["localhost", *(f"rankdeck-{number}" for number in range(1, len(group)))]
    return (
        "mpirun",
        *("-np", str(sum(member.nproc for member in group))),
        *("--host", ",".join(f"{host}:{member.nproc}" for host, member in zip(hosts, group, strict=True))),
        *("--map-by", "slot", "--bind-to", "none"),
    )
