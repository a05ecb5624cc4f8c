"""LoRA adapters."""

import warnings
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


def lora_targets(model: Any, options: Options) -> list[str] | None:
    """The names of the modules to adapt; None for every linear one."""
    leaves = {name.rpartition(".")[2] for name, module in model.named_modules() if not any(module.children())}
    if options.lora_targets is None:
        return next((list(names) for names in _ATTENTION if leaves.issuperset(names)), None)
    if options.lora_targets == "all-linear":
        return None
    targets = [name.strip() for name in options.lora_targets.split(",") if name.strip()]
    # peft is content if any one name matches.
    if unknown := [name for name in targets if name.rpartition(".")[2] not in leaves]:
        raise UsageError(f"--lora-targets: the model has no {unknown[0]}. It has {', '.join(sorted(leaves))}.")
    return targets


def with_lora(model: Any, options: Options) -> Any:
    peft, targets = require("peft", "LoRA"), lora_targets(model, options)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if targets is None else targets,
    )
    torch.manual_seed(options.seed)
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
