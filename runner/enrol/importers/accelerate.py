"""Accelerate's config. Its settings become the variables that `accelerate launch` would have set."""

from typing import Any

from ...config.text_files import parse_yaml
from ...errors import UsageError
from .model import MAX_PROCESSES, Imported, ImportedMachine, gpu_list, is_loopback, machine_count, number, take_port

_SUPPORTED = ("NO", "MULTI_GPU", "MULTI_CPU", "FSDP", "DEEPSPEED")
_UNSET = ("", "null", "~", "none")
_OFF = ("no", "false", "off")
_VARIABLES = {
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "use_cpu": "ACCELERATE_USE_CPU",
    "debug": "ACCELERATE_DEBUG_MODE",
    "enable_cpu_affinity": "ACCELERATE_CPU_AFFINITY",
}
_RENAMED = {
    "fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "fsdp_backward_prefetch_policy": "FSDP_BACKWARD_PREFETCH",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "offload_optimizer_nvme_path": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH",
    "offload_param_nvme_path": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
}
_SECTIONS = {"fsdp_config": "fsdp_", "deepspeed_config": "", "dynamo_config": "dynamo_"}
"""With the prefix that their keys may leave out."""
# Where `accelerate launch` has other defaults than Accelerate in the script.
_FSDP_DEFAULTS = {
    "FSDP_USE_ORIG_PARAMS": "true",
    "FSDP_SYNC_MODULE_STATES": "true",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
    "FSDP_MIN_NUM_PARAMS": "100000000",
}
_LAUNCHING = {"rdzv_backend", "rdzv_conf", "same_network", "deepspeed_multinode_launcher"}
_WITHOUT_EFFECT = ("compute_environment", "main_training_function")


def read_accelerate(text: str, source: str) -> Imported:
    document = parse_yaml(text, source)
    if not isinstance(document, dict):
        raise UsageError(f"{source} is not an Accelerate config.", "`accelerate config` writes one.")
    return from_settings(document, source)


def from_settings(document: dict[Any, Any], source: str) -> Imported:
    """Takes the keys of a config, which are also the flags of `accelerate launch`."""
    settings, imported = _set_values(document), Imported()

    def take(key: str, default: str = "") -> str:
        if not isinstance(value := settings.pop(key, default), str):
            raise UsageError(f"{source}: `{key}` must be a single value.", "`accelerate config` writes the file.")
        return value

    kind = take("distributed_type", "NO").upper().replace("FALSE", "NO")
    if kind not in _SUPPORTED:
        raise UsageError(f"{source}: distributed_type {kind} is not supported.", f"These are: {', '.join(_SUPPORTED)}.")
    count = machine_count(take("num_machines", "1"), f"{source}: num_machines")
    node: dict[str, Any] = {}
    if (total := take("num_processes", "-1")) != "-1":
        each, rest = divmod(number(total, f"{source}: num_processes", 1, count * MAX_PROCESSES), count)
        if rest:
            imported.drop(f"num_processes {total}", f"it does not divide by {count} machines; each gets one a GPU")
        else:
            node["nproc"] = each
    if isinstance(ids := settings.get("gpu_ids"), list):
        settings["gpu_ids"] = ",".join(map(str, ids))
    if (gpus := gpu_list(ids := take("gpu_ids", "all").strip("[]"))) is not None:
        node["gpus"] = gpus
    elif ids.lower() != "all":
        imported.drop(f"gpu_ids {ids[:40]}", "it is not a list like 0,1; `gpus` names a node's")
    env = {name: value for key, name in _VARIABLES.items() if (value := take(key, "no").lower()) not in _OFF}
    if kind == "MULTI_CPU" or "ACCELERATE_USE_CPU" in env:
        env["ACCELERATE_USE_CPU"], node["gpus"] = "true", []
    for plugin in ("FSDP", "DEEPSPEED"):
        if kind == plugin:
            env[f"ACCELERATE_USE_{kind}"] = "true"
        elif settings.pop(section := f"{plugin.lower()}_config", None):
            imported.drop(section, f"it has no effect unless distributed_type is {plugin}")
    if kind == "FSDP":
        env |= _FSDP_DEFAULTS
    if port := take("main_process_port"):
        take_port(imported, port, f"{source}: main_process_port")
    take("machine_rank")
    master = take("main_process_ip")
    if count == 1 and master and not is_loopback(master):
        imported.drop("main_process_ip", "the config is for one machine, taken to be this one; --hosts names another")
    if count == 1 or not master or is_loopback(master):
        first = ImportedMachine("local" if count == 1 else None, dict(node))
    else:
        first = ImportedMachine(master, dict(node), as_master=True)
    imported.machines = [first, *(ImportedMachine(None, dict(node)) for _ in range(count - 1))]
    _take_the_rest(settings, env, imported)
    if env:
        imported.job["env"] = env
    return imported


def _set_values(table: dict[Any, Any]) -> dict[str, Any]:
    values = {str(key): value.strip() if isinstance(value, str) else value for key, value in table.items()}
    return {key: value for key, value in values.items() if value and str(value).lower() not in _UNSET}


def _take_the_rest(settings: dict[str, Any], env: dict[str, str], imported: Imported) -> None:
    entries = {key: value for key, value in settings.items() if key not in _SECTIONS}
    for section, prefix in _SECTIONS.items():
        if isinstance(table := settings.get(section), dict):
            entries |= {prefix + key.removeprefix(prefix): value for key, value in _set_values(table).items()}
    for key, value in entries.items():
        name = _RENAMED.get(key) or {"fsdp": key, "dynamo": f"accelerate_{key}"}.get(key.partition("_")[0], "").upper()
        if name.isidentifier() and name.isascii() and isinstance(value, str):
            env[name] = value.lower() if value.lower() in ("true", "false") else value
        elif key in _LAUNCHING:
            imported.needless.append(key)
        elif key == "deepspeed_hostfile":
            imported.drop(key, f"it is not read from here; for its machines, run `rankdeck import {value}`")
        elif key not in _WITHOUT_EFFECT and str(value).lower() not in _OFF:
            imported.drop(key, "it has no counterpart; set it in the script")
