"""LoRA adapters."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from .errors import TrainError, UsageError, first_line, require
from .options import Options

# The query and value projections, or the fused matrix that holds them, under the names that models use.
_ATTENTION = (
    ("q_proj", "v_proj"),
    ("q_b_proj", "kv_b_proj"),
    ("qkv_proj",),
    ("query_key_value",),
    ("c_attn",),
    ("Wqkv",),
    ("query", "value"),
)


def is_linear(module: torch.nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer too."""
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def _language_modules(model: Any) -> dict[str, torch.nn.Module]:
    """The modules that text passes through. A multimodal model's other towers use the same names."""
    modules = dict(model.named_modules())
    if model.config.get_text_config() is model.config:
        return modules
    text = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return {path: module for path, module in modules.items() if module in text}


def adapted_modules(model: Any, options: Options) -> set[torch.nn.Module]:
    modules, targets = _language_modules(model), _targets(model, options)
    if targets is None:
        return set(filter(is_linear, modules.values())) - {model.get_output_embeddings()}
    return {module for path, module in modules.items() if any(f".{path}".endswith(f".{each}") for each in targets)}


def _targets(model: Any, options: Options) -> list[str] | None:
    """The names of the modules to adapt; None for every linear one."""
    leaves = {path.rpartition(".")[2] for path, each in _language_modules(model).items() if not any(each.children())}
    if options.lora_targets is None:
        return next((list(names) for names in _ATTENTION if leaves.issuperset(names)), None)
    if options.lora_targets == "all-linear":
        return None
    targets = [name.strip() for name in options.lora_targets.split(",") if name.strip()]
    # peft is content if any one name matches.
    if unknown := [name for name in targets if name.rpartition(".")[2] not in leaves]:
        raise UsageError(f"--lora-targets: the model has no {unknown[0]}. It has {', '.join(sorted(leaves))}.")
    return targets


def _target_modules(model: Any, options: Options) -> list[str] | str:
    """What peft is told to adapt. In a multimodal model that is a pattern, which only the language model matches."""
    if model.config.get_text_config() is model.config:
        return _targets(model, options) or "all-linear"
    adapted = adapted_modules(model, options)
    paths = [re.escape(path) for path, module in model.named_modules() if module in adapted]
    if options.lora_targets is None or options.lora_targets == "all-linear":
        paths = [re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", path) for path in paths]
    return "|".join(dict.fromkeys(paths))


def with_saved_adapter(model: Any, folder: Path) -> Any:
    """Add the adapter's modules. `load_adapter_weights` fills them."""
    peft = require("peft", "LoRA")
    return _adapt(model, peft.PeftConfig.from_pretrained(str(folder)))


def load_adapter_weights(model: Any, folder: Path) -> None:
    """Fill the adapter's modules that this rank has."""
    peft = require("peft", "LoRA")
    try:
        missing = peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder), device="cpu")).missing_keys
    except Exception as error:
        raise UsageError(f"Cannot load the adapter in {folder}: {first_line(error)}") from error
    if lacking := [name for name in missing if "lora_" in name]:
        raise UsageError(f"The adapter in {folder} is of another model: it lacks {lacking[0]}.")


def with_lora(model: Any, options: Options) -> Any:
    peft, transformers = require("peft", "LoRA"), require("transformers", "LoRA")
    config = peft.LoraConfig(
        # peft loads an adapter of this type with AutoModelForCausalLM, which does not know every multimodal model.
        task_type="CAUSAL_LM" if type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None,
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=_target_modules(model, options),
    )
    torch.manual_seed(options.seed)
    return _adapt(model, config)


def _adapt(model: Any, config: Any) -> Any:
    peft = require("peft", "LoRA")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise TrainError(f"Cannot add LoRA adapters: {first_line(error)} Try other --lora-targets.") from error
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model
