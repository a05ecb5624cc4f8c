"""Decides what becomes of each variable that torchrun was started with."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...config.model import is_secret
from .model import Imported, gpu_list
from .shell import UNKNOWN, shown

PLACEHOLDERS = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
_SET_BY_RANKDECK = re.compile(
    r"MASTER_(ADDR|PORT)|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|N(UM_)?NODES|(NPROC|GPUS)_PER_NODE|PET_.*"
    r"|(NCCL|GLOO|TP)_SOCKET_IFNAME|PATH"
)
_DROPPED = {
    r"(NCCL|GLOO)_TIMEOUT": "nothing reads it; pass timeout= to init_process_group",
    r"NCCL_P2P_DISABLE": (
        "it concerns GPUs within one machine, not the network; set it only on a node whose own GPUs hang together"
    ),
}


def take_variables(environments: Sequence[Mapping[str, str]], imported: Imported) -> list[dict[str, Any]]:
    """What all of `environments` share goes to the job. Returns the node keys for each."""
    nodes: list[dict[str, Any]] = [{} for _ in environments]
    kept = [_sorted_out(environment, node, imported) for environment, node in zip(environments, nodes, strict=True)]
    if secrets := imported.job.get("pass_env"):
        imported.note(f"Export {', '.join(secrets)} before a run. Only a secret's name is kept, in `pass_env`.")
    shared = {name: value for name, value in kept[0].items() if all(own.get(name) == value for own in kept)}
    if shared:
        imported.job["env"] = shared
    for node, own in zip(nodes, kept, strict=True):
        if rest := {name: value for name, value in own.items() if name not in shared}:
            node["env"] = rest
    return nodes


def _sorted_out(environment: Mapping[str, str], node: dict[str, Any], imported: Imported) -> dict[str, str]:
    kept = {}
    for name, written in environment.items():
        itself = rf"{UNKNOWN}\$\{{?{name}\}}?{UNKNOWN}"
        value = re.sub(rf"^{itself}:|:{itself}", "", written)
        if _SET_BY_RANKDECK.fullmatch(name):
            imported.needless.append(name)
        elif why := next((why for names, why in _DROPPED.items() if re.fullmatch(names, name)), None):
            imported.drop(name, why)
        elif is_secret(name, value):
            if name not in (names := imported.job.setdefault("pass_env", [])):
                names.append(name)
        elif UNKNOWN in value or value.startswith("~") or ":~/" in value:
            unknown = value.split(UNKNOWN)[1] if UNKNOWN in value else "~"
            imported.drop(f"{name} (from {shown(unknown)[:40]})", "no shell will fill in the value; write it in `env`")
        elif name == "CUDA_VISIBLE_DEVICES" and (gpus := gpu_list(value)) is not None:
            node["gpus"] = gpus
        else:
            kept[name] = value
    return kept
