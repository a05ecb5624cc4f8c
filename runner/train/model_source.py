"""Loads the language model that --model names: a pretrained one, an adapter's, or bert and gpt2 from random weights."""

import copy
import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from . import hardware, tensorfile
from .errors import UsageError, first_line, require
from .group import RankGroup
from .lora import load_adapter_weights, with_lora, with_saved_adapter
from .options import Options, from_scratch

_HUB_NAMES = {"gpt2": "openai-community/gpt2"}
_NF4 = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
}
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class ModelSource:
    """Reads the configuration at once, and the rest on request."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._transformers = transformers = require("transformers", f"--model {options.model}")
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        self.from_scratch = from_scratch(options.model, options.dataset)
        folder = Path(options.model).expanduser()
        own = str(folder) if folder.is_dir() else _HUB_NAMES.get(options.model, options.model)
        self._adapter = folder if (folder / "adapter_config.json").is_file() else None
        self._name = name = _base_of(folder, options) if self._adapter else own
        synthetic = options.dataset == ["synthetic_text"]
        with _loading(name):
            fresh = self.from_scratch
            self.config = (
                _fresh_config(transformers, options) if fresh else transformers.AutoConfig.from_pretrained(name)
            )
            has_tokenizer = not self._adapter or (folder / "tokenizer_config.json").is_file()
            self.tokenizer: Any = (
                None if synthetic else transformers.AutoTokenizer.from_pretrained(own if has_tokenizer else name)
            )
        self._model_class = self._choose_class()
        self.most_tokens: int = getattr(self.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        if (options.seq_len or 0) > self.most_tokens:
            raise UsageError(
                f"--seq-len {options.seq_len} is more than the {self.most_tokens} tokens that this model takes."
            )
        self.length = options.seq_len or min(self.most_tokens, 128 if synthetic else 512)
        self._stored_quantisation = vars(self.config).pop("quantization_config", None)
        self.quantisation: dict[str, Any] = self._stored_quantisation or (_NF4 if options.load_in_4bit else {})
        self._uses_cache = getattr(self.config.get_text_config(), "use_cache", True)
        self.fixed_stops: set[int] | None = None
        """With LoRA, the tokens on which the model stops. peft loads them from the base model, whatever is saved."""
        if (options.lora or self._adapter) and not synthetic:
            try:
                settings = transformers.GenerationConfig.from_pretrained(name)
            except OSError:
                settings = self.config.get_text_config()
            self.fixed_stops = set(_stops_of(settings))

    def _choose_class(self) -> Any:
        transformers, kind = self._transformers, type(self.config)
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not self.config.is_encoder_decoder:
            return transformers.AutoModelForImageTextToText
        raise UsageError(
            f"--model {self._name} is of the type {self.config.model_type}, which is no causal language model. "
            "Choose one that writes text from left to right, such as a Llama, Qwen or Gemma."
        )

    def dtype(self, precision: str) -> torch.dtype:
        """Weights that are trained stay in fp32, where small updates are not lost. Frozen ones need not."""
        return hardware.DTYPES[precision] if self._options.lora or not self._options.trains else torch.float32

    def skeleton(self) -> Any:
        """The model's modules, with weights that have shapes but take no memory."""
        with _loading(self._name), torch.device("meta"):
            model = self.with_random_weights()
        # An adapter records this name, and the text part of a multimodal configuration has none.
        model.name_or_path = model.config.name_or_path = self._name
        return model

    def with_random_weights(self) -> Any:
        config = copy.deepcopy(self.config)
        if self._options.model == "bert":
            return self._transformers.BertForMaskedLM(config)
        return self._model_class.from_config(config, dtype=torch.float32)

    def pretrained(self, group: RankGroup, model_class: Any = None, config: Any = None) -> Any:
        """The model with its weights, on this rank's device. A stage of a split gives a class and configuration."""
        options, stored, method = self._options, self._stored_quantisation, self.quantisation.get("quant_method")
        if stored and options.trains and not options.lora:
            raise UsageError(f"--model {self._name} is quantised, so its own weights cannot be trained. Add --lora.")
        dtype = self.dtype(group.precision)
        config, extra = copy.deepcopy(config or self.config), dict[str, Any]()
        if options.lora or stored:
            require("peft", "LoRA" if options.lora else "A quantised model")
            extra["device_map"] = {"": group.device}
        if method == "bitsandbytes":
            require("bitsandbytes", "A 4-bit or 8-bit model")
        if stored:
            # transformers cannot train through these kinds, and unpacks them anyway on most cards.
            config.quantization_config = stored | ({"dequantize": True} if method in ("fp8", "mxfp4") else {})
        elif options.load_in_4bit:
            extra["quantization_config"] = self._transformers.BitsAndBytesConfig.from_dict(_NF4)
        with _loading(self._name):
            model = (model_class or self._model_class).from_pretrained(self._name, config=config, dtype=dtype, **extra)
        if self._adapter and (self._adapter / "generation_config.json").is_file():
            model.generation_config = self._transformers.GenerationConfig.from_pretrained(self._adapter)
        for parameter in model.parameters() if stored else ():
            # transformers leaves the other weights of a quantised checkpoint in the precision that they were saved in.
            if type(parameter) is torch.nn.Parameter and parameter.dtype in hardware.DTYPES.values():
                parameter.data = parameter.data.to(dtype)
        for module in model.modules():
            if type(module).__name__ == "Linear4bit":
                module.compute_dtype, module.compute_type_is_set = dtype, True
                # On some CPUs, evaluating would repack the weights into a form that cannot be trained through.
                module.support_avx512bf16_for_cpu = False
        return model if "device_map" in extra else model.to(group.device)

    def with_adapters(self, model: Any, before_loading: Callable[[], None] = lambda: None) -> Any:
        """The model with new adapters to train, with those that --model names, or as it is."""
        if self._adapter:
            model = with_saved_adapter(model, self._adapter)
        elif self._options.lora and self._options.trains:
            model = with_lora(model, self._options)
        before_loading()
        if self._adapter:
            load_adapter_weights(model, self._adapter)
        return model

    def identity(self, signs: Mapping[str, bytes]) -> str:
        """Tells this model from others. `signs` are the `weight_signs` of all of it."""
        if self.from_scratch:
            return f"{self._options.model} of width {self.config.hidden_size}"
        checksum = hashlib.sha256(b"".join(signs[name] for name in sorted(signs)))
        return f"{self.config.model_type} with weights {checksum.hexdigest()[:16]}"

    def prepare_for_training(self, model: Any) -> None:
        model.config.get_text_config().use_cache = False
        if self._options.gradient_checkpointing and not model.supports_gradient_checkpointing:
            raise UsageError(f"{type(model).__name__} does not support --gradient-checkpointing.")

    def export(self, model: Any, folder: Path, stops: Collection[int], **settings: Any) -> None:
        """Save the model or adapter with what is needed to use it. It stops on `stops`, as well as where it did."""
        # The cache is for generating, so it comes back on in the final model.
        model.config.get_text_config().use_cache = self._uses_cache
        generation = getattr(model, "generation_config", None)
        if generation and (new := sorted(set(stops) - set(_stops_of(generation)))):
            generation.eos_token_id = [*_stops_of(generation), *new]
        if self._options.lora:
            # Left to itself, peft asks the hub whether the embeddings have changed.
            model.save_pretrained(folder, save_embedding_layers=False)
            if generation:
                generation.to_json_file(folder / "generation_config.json")
        else:
            model.save_pretrained(folder, **settings)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        for name in _PROCESSOR_FILES if self.config.get_text_config() is not self.config else ():
            # Copied, since loading a processor needs torchvision, which training on text does not.
            if path := self._file(name):
                shutil.copyfile(path, folder / name)

    def _file(self, name: str) -> str | None:
        """One of the model's files, if it has that one."""
        try:
            path: str | None = self._transformers.utils.cached_file(self._name, name)
        except OSError:
            return None
        return path


def _stops_of(settings: Any) -> list[int]:
    stops = getattr(settings, "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def _base_of(adapter: Path, options: Options) -> str:
    if options.trains:
        raise UsageError(
            f"--model {adapter} is an adapter, which can be tried with --generate or --eval-only. "
            "To train it further, run the command that made it with a higher --max-steps."
        )
    with _loading(str(adapter)):
        name = json.loads((adapter / "adapter_config.json").read_text()).get("base_model_name_or_path")
    if not name:
        raise UsageError(f"{adapter}/adapter_config.json names no model. Write its name in base_model_name_or_path.")
    return str(name)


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
