"""Language models: pretrained ones in full or with LoRA, and bert and gpt2 from random weights."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from . import hardware, tensorfile
from .errors import TrainError, UsageError, first_line, require
from .group import RankGroup
from .options import Options, from_scratch
from .task import Task, hold_out
from .text_data import TextData, print_samples
from .tokens import synthetic_text

_HUB_NAMES = {"gpt2": "openai-community/gpt2"}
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


class ModelSource:
    """What --model names, short of its weights."""

    def __init__(self, options: Options) -> None:
        self.transformers = require("transformers", f"--model {options.model}")
        if not sys.stderr.isatty():
            self.transformers.logging.disable_progress_bar()
        self.from_scratch = from_scratch(options.model, options.dataset)
        folder = Path(options.model).expanduser()
        self.name = str(folder) if folder.is_dir() else _HUB_NAMES.get(options.model, options.model)
        synthetic = options.dataset == ["synthetic_text"]
        with _loading(self.name):
            if self.from_scratch:
                self.config = _fresh_config(self.transformers, options)
            else:
                self.config = self.transformers.AutoConfig.from_pretrained(self.name)
            self.tokenizer = None if synthetic else self.transformers.AutoTokenizer.from_pretrained(self.name)
        self.length = _sequence_length(options, self.config, synthetic)


def show_data(options: Options, count: int) -> None:
    data, source = TextData(options, quiet=False), ModelSource(options)
    print_samples(data.training(source.tokenizer, source.length), source.tokenizer, count)


def language_task(options: Options, group: RankGroup) -> Task:
    data = None if options.dataset == ["synthetic_text"] else TextData(options, quiet=group.rank > 0)
    source = ModelSource(options)
    transformers, scratch, name, config, tokenizer = (
        source.transformers,
        source.from_scratch,
        source.name,
        source.config,
        source.tokenizer,
    )
    if data is None:
        samples = synthetic_text(config.get_text_config().vocab_size, source.length, masked=options.model == "bert")
        train, held_out = hold_out(samples, None, options)
    else:
        train, held_out = hold_out(
            data.training(tokenizer, source.length), data.held_out(tokenizer, source.length), options
        )

    if scratch:
        kind = transformers.BertForMaskedLM if options.model == "bert" else transformers.GPT2LMHeadModel
        model, identity = kind(config).to(group.device), f"{options.model} of width {config.hidden_size}"
    else:
        model = _pretrained(transformers, name, config, options, group)
        identity = f"{config.model_type} with weights {_signature(model)}"
    # The cache is for generating, so it comes back on in the final model.
    text_config = model.config.get_text_config()
    used_cache, text_config.use_cache = getattr(text_config, "use_cache", True), False
    if options.gradient_checkpointing:
        _enable_checkpointing(model)
    if options.lora:
        model = _with_lora(model, options)

    def export(final: Path) -> None:
        text_config.use_cache = used_cache
        # Left to itself, peft asks the hub whether the embeddings have changed.
        model.save_pretrained(final, **({"save_embedding_layers": False} if options.lora else {}))
        if tokenizer is not None:
            tokenizer.save_pretrained(final)

    return Task(model, identity, train, held_out, export)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if hardware.is_out_of_memory(error):
            raise
        raise UsageError(
            f"Cannot load --model {name} as a causal language model: {first_line(error)} "
            "(A folder must be on every node. A name needs the internet and, if gated, HF_TOKEN.)"
        ) from error


def _fresh_config(transformers: Any, options: Options) -> Any:
    """At the default width, these are BERT base and GPT-2 small."""
    width = options.width or 768
    depth = width // 64
    if options.model == "bert":
        return transformers.BertConfig(
            hidden_size=width, num_hidden_layers=depth, num_attention_heads=depth, intermediate_size=4 * width
        )
    return transformers.GPT2Config(n_embd=width, n_layer=depth, n_head=depth)


def _sequence_length(options: Options, config: Any, synthetic: bool) -> int:
    most: int = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if (options.seq_len or 0) > most:
        raise UsageError(f"--seq-len {options.seq_len} is more than the {most} tokens that this model takes.")
    return options.seq_len or min(most, 128 if synthetic else 512)


def _pretrained(transformers: Any, name: str, config: Any, options: Options, group: RankGroup) -> Any:
    quantised = getattr(config, "quantization_config", None)
    if quantised and not options.lora:
        raise UsageError(f"--model {name} is quantised, so its own weights cannot be trained. Add --lora.")
    if options.lora:
        require("peft", "LoRA")
    if (quantised or {}).get("quant_method") == "bitsandbytes" or (options.load_in_4bit and not quantised):
        require("bitsandbytes", "A 4-bit or 8-bit model")
    # Weights that are trained stay in fp32, where small updates are not lost. Frozen ones need not.
    dtype = hardware.DTYPES[group.precision] if options.lora else torch.float32
    extra: dict[str, Any] = {"device_map": {"": group.device}} if options.lora else {}
    if options.load_in_4bit and not quantised:
        extra["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    with _loading(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **extra)
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            module.compute_dtype, module.compute_type_is_set = dtype, True
            # On some CPUs, evaluating would repack the weights into a form that cannot be trained through.
            module.support_avx512bf16_for_cpu = False
    return model if options.lora else model.to(group.device)


def _signature(model: torch.nn.Module) -> str:
    """Signs of some weights of each layer. They tell models apart, yet survive a change of precision."""
    floats = [each.detach().flatten() for _, each in sorted(model.named_parameters()) if each.is_floating_point()]
    return tensorfile.digest(*(each[:: max(1, len(each) // 65536)].signbit() for each in floats))


def _enable_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UsageError(f"{type(model).__name__} does not support --gradient-checkpointing.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def _with_lora(model: Any, options: Options) -> Any:
    peft = require("peft", "LoRA")
    leaves = {name.rpartition(".")[2] for name, module in model.named_modules() if not any(module.children())}
    targets: list[str] | str = "all-linear"
    if options.lora_targets is None:
        targets = next((list(names) for names in _ATTENTION if leaves.issuperset(names)), targets)
    elif options.lora_targets != targets:
        targets = [name.strip() for name in options.lora_targets.split(",") if name.strip()]
        # peft is content if any one name matches.
        if unknown := [name for name in targets if name.rpartition(".")[2] not in leaves]:
            raise UsageError(f"--lora-targets: the model has no {unknown[0]}. It has {', '.join(sorted(leaves))}.")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=targets,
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
