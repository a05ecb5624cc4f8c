"""Loads the language model that --model names: a pretrained one, or bert and gpt2 from random weights."""

import copy
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from . import hardware, tensorfile
from .errors import UsageError, first_line, require
from .group import RankGroup
from .options import Options, from_scratch

_HUB_NAMES = {"gpt2": "openai-community/gpt2"}


class ModelSource:
    """Reads the configuration at once, and the rest on request."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._transformers = transformers = require("transformers", f"--model {options.model}")
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        self.from_scratch = from_scratch(options.model, options.dataset)
        folder = Path(options.model).expanduser()
        self._name = name = str(folder) if folder.is_dir() else _HUB_NAMES.get(options.model, options.model)
        synthetic = options.dataset == ["synthetic_text"]
        with _loading(name):
            fresh = self.from_scratch
            self.config = (
                _fresh_config(transformers, options) if fresh else transformers.AutoConfig.from_pretrained(name)
            )
            self.tokenizer = None if synthetic else transformers.AutoTokenizer.from_pretrained(name)
        self.length = _sequence_length(options, self.config, synthetic)
        self.quantisation: dict[str, Any] = getattr(self.config, "quantization_config", None) or {}
        self._uses_cache = getattr(self.config.get_text_config(), "use_cache", True)

    def dtype(self, precision: str) -> torch.dtype:
        """Weights that are trained stay in fp32, where small updates are not lost. Frozen ones need not."""
        return hardware.DTYPES[precision] if self._options.lora else torch.float32

    def skeleton(self) -> Any:
        """The model's modules, with weights that have shapes but take no memory."""
        with _loading(self._name), torch.device("meta"):
            return self.with_random_weights()

    def with_random_weights(self) -> Any:
        config = copy.deepcopy(self.config)
        if self._options.model == "bert":
            return self._transformers.BertForMaskedLM(config)
        return self._transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def pretrained(self, group: RankGroup, model_class: Any = None, **extra: Any) -> Any:
        options, quantised = self._options, self.quantisation
        if quantised and not options.lora:
            raise UsageError(f"--model {self._name} is quantised, so its own weights cannot be trained. Add --lora.")
        if options.lora:
            require("peft", "LoRA")
            extra["device_map"] = {"": group.device}
        if quantised.get("quant_method") == "bitsandbytes" or (options.load_in_4bit and not quantised):
            require("bitsandbytes", "A 4-bit or 8-bit model")
        if options.load_in_4bit and not quantised:
            extra["quantization_config"] = self._transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
            )
        dtype, model_class = self.dtype(group.precision), model_class or self._transformers.AutoModelForCausalLM
        with _loading(self._name):
            model = model_class.from_pretrained(self._name, dtype=dtype, **extra)
        for module in model.modules():
            if type(module).__name__ == "Linear4bit":
                module.compute_dtype, module.compute_type_is_set = dtype, True
                # On some CPUs, evaluating would repack the weights into a form that cannot be trained through.
                module.support_avx512bf16_for_cpu = False
        return model if options.lora else model.to(group.device)

    def identity(self, signs: Mapping[str, bytes]) -> str:
        """Tells this model from others. `signs` are the `weight_signs` of all of it."""
        if self.from_scratch:
            return f"{self._options.model} of width {self.config.hidden_size}"
        checksum = hashlib.sha256(b"".join(signs[name] for name in sorted(signs)))
        return f"{self.config.model_type} with weights {checksum.hexdigest()[:16]}"

    def prepare_for_training(self, model: Any) -> None:
        model.config.get_text_config().use_cache = False
        if not self._options.gradient_checkpointing:
            return
        if not model.supports_gradient_checkpointing:
            raise UsageError(f"{type(model).__name__} does not support --gradient-checkpointing.")
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})

    def export(self, model: Any, folder: Path, **settings: Any) -> None:
        # The cache is for generating, so it comes back on in the final model.
        model.config.get_text_config().use_cache = self._uses_cache
        # Left to itself, peft asks the hub whether the embeddings have changed.
        model.save_pretrained(folder, **({"save_embedding_layers": False} if self._options.lora else settings))
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)


def weight_signs(model: torch.nn.Module) -> dict[str, bytes]:
    """The signs of some weights of each parameter. They tell models apart, yet survive a change of precision."""
    floats = {name: each.detach().flatten() for name, each in model.named_parameters() if each.is_floating_point()}
    return {
        name: b"".join(tensorfile.chunks(each[:: max(1, len(each) // 65536)].signbit()))
        for name, each in floats.items()
    }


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
