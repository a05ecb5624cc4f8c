"""Rewrites `accelerate launch`, `deepspeed` and bare `srun python` lines as the torchrun lines that do the same."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...config.text_files import parse_yaml, read_text
from ...errors import UsageError
from .accelerate import from_settings
from .hostfile import read_hostfile
from .model import Imported, ImportedMachine
from .session import Launch
from .shell import UNKNOWN, shown

_ACCELERATE_KINDS = {"multi_gpu": "MULTI_GPU", "use_fsdp": "FSDP", "use_deepspeed": "DEEPSPEED", "tpu": "XLA"}
_ACCELERATE_KINDS |= {"use_megatron_lm": "MEGATRON_LM"}
_ACCELERATE_SWITCHES = {*_ACCELERATE_KINDS, "cpu", "use_cpu", "ipex", "use_xpu", "same_network", "debug", "quiet"}
_ACCELERATE_SWITCHES |= {"module", "no_python", "enable_cpu_affinity", "downcast_bf16", "use_parallelism_config"}
_ACCELERATE_SWITCHES |= {"dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation"}
_DEEPSPEED_SWITCHES = {"module", "no_python", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid"}
_DEEPSPEED_SWITCHES |= {"elastic_training", "bind_cores_to_rank", "quiet"}
_SHORT = {"m": "module", "q": "quiet", "H": "hostfile", "i": "include", "e": "exclude"}
_ALIASES = {"num_accelerators": "num_gpus", "cpu": "use_cpu"}
_IN_TORCHRUN = {
    **dict.fromkeys(("num_machines", "num_nodes"), "nnodes"),
    **dict.fromkeys(("machine_rank", "node_rank"), "node-rank"),
    **dict.fromkeys(("main_process_ip", "master_addr"), "master-addr"),
    **dict.fromkeys(("main_process_port", "master_port"), "master-port"),
    **{name: name for name in ("module", "no_python", "max_restarts")},
}
_NOT_GIVEN = f"{UNKNOWN}?{UNKNOWN}"


def as_torchrun(launch: Launch, root: Path, imported: Imported) -> list[Launch]:
    """One line, or one for each machine that the launcher would reach. Files that it names are read from `root`."""
    if launch.program == "accelerate":
        return [_accelerate(launch, root, imported)]
    if launch.program == "deepspeed":
        return _deepspeed(launch, root, imported)
    return [_srun(launch, imported) if launch.program == "srun" else launch]


def _split(launch: Launch, switches: Collection[str]) -> tuple[dict[str, str], int]:
    """The launcher's flags, and the index of the script."""
    flags, words, index = {}, launch.arguments, 0
    while index < len(words) and words[index].startswith("-") and words[index] != "--":
        written, equals, value = words[index].partition("=")
        name = written.lstrip("-").replace("-", "_")
        name = _SHORT.get(name, name)
        if not equals and name not in switches:
            index += 1
            value = "".join(words[index : index + 1])
        flags[_ALIASES.get(name, name)] = value if equals or name not in switches else "true"
        index += 1
    return flags, index


def _rewritten(launch: Launch, flags: dict[str, Any], script: int, nproc: object) -> Launch:
    options = [f"--{_IN_TORCHRUN[name]}={value}" for name, value in flags.items() if name in _IN_TORCHRUN]
    options.append(f"--nproc-per-node={nproc or 'gpu'}")
    arguments, templates = ([*options, *words[script:]] for words in (launch.arguments, launch.templates))
    return replace(launch, arguments=arguments, templates=templates)


def _read_named(name: str, flag: str, root: Path, imported: Imported) -> str | None:
    try:
        if UNKNOWN not in name:
            return read_text(root / Path(name).expanduser())
    except (UsageError, RuntimeError):
        pass
    imported.drop(f"--{flag} {shown(name)[:80]}", "it cannot be read here, so what it sets is missing below")
    return None


def _accelerate(launch: Launch, root: Path, imported: Imported) -> Launch:
    flags, script = _split(launch, _ACCELERATE_SWITCHES)
    settings: dict[str, Any] = {}
    if name := flags.pop("config_file", None):
        if text := _read_named(name, "config_file", root, imported):
            document = parse_yaml(text, name)
            settings = document if isinstance(document, dict) else {}
    else:
        imported.note("Accelerate's default config is not read. If the line relies on it, add its --config_file.")
    # The file's own rank is that of the one machine that it was written on.
    settings.pop("machine_rank", None)
    for switch, kind in _ACCELERATE_KINDS.items():
        if flags.pop(switch, None) and (switch != "multi_gpu" or "distributed_type" not in settings):
            settings["distributed_type"] = kind
    for section in ("fsdp_config", "deepspeed_config", "dynamo_config"):
        if isinstance(table := settings.get(section), dict):
            settings[section] = {key: value for key, value in table.items() if key not in flags}
    settings |= flags
    launching = {key: value for key in _IN_TORCHRUN if (value := settings.pop(key, None)) not in (None, "", "null")}
    if UNKNOWN in str(count := launching.get("num_machines", "1")):
        settings.pop("num_processes", None)
    else:
        settings["num_machines"] = count
    for key in [key for key, value in settings.items() if isinstance(value, str) and UNKNOWN in value]:
        imported.drop(f"--{key} {shown(settings.pop(key))[:40]}", "the input does not give the value")
    config = from_settings(settings, launch.place)
    imported.needless += config.needless
    for why, whats in config.dropped.items():
        imported.dropped.setdefault(why, []).extend(whats)
    node, context = config.machines[0].settings, launch.context.copy()
    env = dict(config.job.get("env", {}))
    if "gpus" in node:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, node["gpus"]))
    for variable, value in env.items():
        context.export(variable, value)
    return _rewritten(replace(launch, context=context), launching, script, node.get("nproc"))


def _deepspeed(launch: Launch, root: Path, imported: Imported) -> list[Launch]:
    flags, script = _split(launch, _DEEPSPEED_SWITCHES)
    flags = {name: value for name, value in flags.items() if value != "-1"}
    if not flags.pop("no_local_rank", None):
        imported.note("deepspeed passed --local_rank. The script must now read LOCAL_RANK.")
    machines = _deepspeed_machines(flags, root, imported)
    nproc = flags.pop("num_gpus", None)
    for name in sorted(flags.keys() - _IN_TORCHRUN.keys()):
        imported.drop(f"--{shown(name)[:40]}", "rankdeck starts the ranks itself, and has no such setting")
    if not machines:
        return [_rewritten(launch, flags, script, nproc)]
    launches = []
    for rank, machine in enumerate(machines):
        context = launch.context.copy()
        context.host = context.host if machine.host == "localhost" else machine.host
        if gpus := machine.settings.get("gpus"):
            context.export("CUDA_VISIBLE_DEVICES", gpus)
        own = flags | {"num_nodes": len(machines), "node_rank": rank}
        count = nproc or (gpus.count(",") + 1 if gpus else machine.settings.get("nproc"))
        launches.append(_rewritten(replace(launch, context=context), own, script, count))
    return launches


def _deepspeed_machines(flags: dict[str, str], root: Path, imported: Imported) -> list[ImportedMachine]:
    """Those of the hostfile, --include and --exclude, which are taken out of `flags`. None if the line names none."""
    machines: list[ImportedMachine] = []
    if name := flags.pop("hostfile", None):
        if text := _read_named(name, "hostfile", root, imported):
            machines = read_hostfile(text, name).machines
        else:
            flags.setdefault("num_nodes", _NOT_GIVEN)
    if UNKNOWN not in flags.get("include", UNKNOWN):
        slots = {machine.host: machine.settings for machine in machines}
        entries = (entry.partition(":") for entry in flags.pop("include").split("@"))
        machines = [ImportedMachine(host, {**slots.get(host, {}), "gpus": gpus}) for host, _, gpus in entries]
    if machines and ":" not in flags.get("exclude", ":"):
        left_out = flags.pop("exclude").split("@")
        machines = [machine for machine in machines if machine.host not in left_out]
    count = flags.get("num_nodes", "")
    return machines[: int(count[:9])] if count.isdecimal() else machines


def _srun(launch: Launch, imported: Imported) -> Launch:
    """Rewrites the line so that each of Slurm's tasks becomes a rank."""
    imported.note("srun started the script itself. It must now read RANK, WORLD_SIZE and LOCAL_RANK, not SLURM_*.")
    slurm = {name: "".join(values) for name, values in launch.context.variables.items()}
    nodes, tasks = slurm.get("SLURM_NNODES", _NOT_GIVEN), slurm.get("SLURM_NTASKS", "")
    nproc: object = slurm.get("SLURM_NTASKS_PER_NODE")
    if not nproc and nodes.isdecimal() and tasks.isdecimal():
        nproc = int(tasks[:9]) // max(1, int(nodes[:9]))
    return _rewritten(launch, {"num_nodes": nodes}, 0, nproc)
