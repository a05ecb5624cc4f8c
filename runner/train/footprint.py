"""The memory that a language model needs, worked out before any of it is loaded."""

import math
import os
import re
from dataclasses import dataclass
from typing import Any

import torch

from . import hardware
from .errors import TrainError
from .events import warn
from .group import RankGroup
from .lora import adapted_modules, is_linear
from .loss import SLICE_LOGITS
from .model_source import ModelSource
from .options import Options

_TRAINED_BYTES = 16
"""A weight, its gradient and AdamW's two moments, in fp32."""
_HOLES = 0.35
"""Of all the activations that a pass makes, even with gradient checkpointing. Measured with glibc."""
_MAPPED_BY_ITSELF = 2**25
"""A block of this size leaves no hole."""


@dataclass(frozen=True)
class Plan:
    """How one rank runs its passes, and the most bytes that it then holds."""

    pass_size: int
    checkpointing: bool
    peak: int


class Footprint:
    """The bytes of the weights, with their gradients and optimizer; and an estimate of what a pass adds."""

    def __init__(self, source: ModelSource, options: Options, precision: str) -> None:
        self.skeleton = model = source.skeleton()
        self._options, self._quantised = options, bool(source.quantisation)
        self._config = model.config.get_text_config()
        self._stored, self._computed = source.dtype(precision).itemsize, hardware.DTYPES[precision].itemsize
        self._in_full = options.trains and not options.lora
        self._adapted = adapted_modules(model, options) if options.trains and options.lora else set()
        self._bytes: dict[str, float] = {}
        for name, weight in model.named_parameters():
            path = name.rpartition(".")[0]
            module = model.get_submodule(path)
            is_matrix = is_linear(module) and weight.dim() == 2
            packed = (
                is_matrix and module is not model.get_output_embeddings() and _packed_bytes(source.quantisation, path)
            )
            self._bytes[name] = weight.numel() * (_TRAINED_BYTES if self._in_full else packed or self._stored)
            if is_matrix and module in self._adapted:
                self._bytes[name] += options.lora_r * sum(weight.shape) * _TRAINED_BYTES
        self.total = round(sum(self._bytes.values()))
        self._layers: int = getattr(self._config, "num_hidden_layers", None) or 1
        self._width: int = getattr(self._config, "hidden_size", None) or model.get_input_embeddings().weight.shape[1]
        self._inner = [each for name, each in model.get_decoder().named_modules() if re.search(r"\.\d+\.", name)]
        self._token_bytes = sum(map(self._kept_by, self._inner)) / self._layers

    def of(self, path: str) -> int:
        """The bytes of one module. A tied weight counts under its first name."""
        return round(sum(size for name, size in self._bytes.items() if name.startswith(f"{path}.")))

    @property
    def checkpointing_choices(self) -> list[bool]:
        """Without gradient checkpointing if that is allowed, since it is quicker; then with it."""
        if self._options.gradient_checkpointing:
            return [True]
        return [False, True] if self._options.trains and self.skeleton.supports_gradient_checkpointing else [False]

    def kept_by_a_layer(self, samples: int, length: int, checkpointing: bool) -> int:
        """The bytes that one layer keeps from a forward pass for its backward pass."""
        if not self._options.trains:
            return 0
        return samples * length * self._width * self._stored if checkpointing else self._layer_bytes(samples, length)

    def scratch(self, samples: int, length: int, checkpointing: bool, with_head: bool = True) -> int:
        """The most bytes that a pass needs for a moment: in one layer, or for the loss."""
        tokens, words = samples * length, self.skeleton.get_input_embeddings().weight.shape[0]
        matrices = [each.weight for each in self._inner if is_linear(each)]
        in_layer = 2 * tokens * max((max(each.shape) for each in matrices), default=0) * self._computed
        if checkpointing or not self._options.trains:
            in_layer += self._layer_bytes(samples, length)
        if self._quantised:
            in_layer += max((each.numel() for each in matrices), default=0) * self._computed
        for_loss = 2 * 4 * min(SLICE_LOGITS, tokens * words) + 4 * tokens * self._width * self._stored
        if self._in_full:
            # A gradient is made whole before it is added to the one that is kept.
            for_loss += words * self._width * 4
        return max(in_layer, for_loss if with_head else 0)

    def plan(self, length: int, free: float, in_main_memory: bool = False) -> Plan:
        """The largest passes that fit in `free` bytes, for samples of this length; else the smallest there are."""
        batch = self._options.global_batch_size
        for checkpointing in self.checkpointing_choices:
            for size in range(min(self._options.batch_size, batch), 0, -1):
                # A batch is cut into passes of equal size.
                samples = math.ceil(batch / math.ceil(batch / size))
                kept = self._layers * self.kept_by_a_layer(samples, length, checkpointing)
                peak = self.total + kept + self.scratch(samples, length, checkpointing)
                peak += self._left_in_holes(samples, length) if in_main_memory else 0
                if peak <= free:
                    return Plan(self._options.batch_size if size == batch else size, checkpointing, peak)
        return Plan(1, checkpointing, peak)

    def _left_in_holes(self, samples: int, length: int) -> int:
        """What malloc holds beyond the tensors, as it cannot give back freed blocks that lie between others."""
        if not self._options.trains or samples * length * self._width * self._computed >= _MAPPED_BY_ITSELF:
            return 0
        return round(_HOLES * self._layers * samples * length * self._token_bytes)

    def _layer_bytes(self, samples: int, length: int) -> int:
        total = samples * length * self._token_bytes
        if self._config._attn_implementation == "eager":
            total += samples * length**2 * getattr(self._config, "num_attention_heads", 0) * 4
        if self._in_full and self._computed < self._stored:
            # Autocast keeps a copy of each matrix, in 16 bits.
            total += sum(each.weight.numel() for each in self._inner if is_linear(each)) * self._computed / self._layers
        return round(total)

    def _kept_by(self, module: torch.nn.Module) -> float:
        """The bytes for each token that a part of a layer keeps. It fits layers that are built like Llama's."""
        width, size = self._width, self._computed
        if is_linear(module):
            # A matrix that reads the hidden states has its output kept; one that writes them, its input.
            shape = next(module.parameters()).shape
            reads, writes = shape[::-1] if isinstance(module, torch.nn.Linear) else shape
            learns: bool = self._in_full or module in self._adapted
            return float(size * (writes + learns * width / 2 if reads == width else reads * (1 + learns)))
        if "Norm" in type(module).__name__:
            return 4.0 * width * (1 + self._in_full)
        experts = [each for each in module.parameters(recurse=False) if each.dim() == 3]
        return float(
            size * getattr(self._config, "num_experts_per_tok", 0) * sum(sum(each.shape[1:]) for each in experts)
        )


def _packed_bytes(quantisation: dict[str, Any], path: str) -> float | None:
    """The bytes of a quantised matrix for each weight, with its scales. None if it is loaded unquantised.

    Only linear modules are asked about: a mixture's experts are not such, and stay as they are.
    """
    skipped = quantisation.get("llm_int8_skip_modules") or quantisation.get("modules_to_not_convert") or ()
    if any(f".{name}." in f".{path}." for name in skipped):
        return None
    if quantisation.get("load_in_4bit"):
        return 0.516 if quantisation.get("bnb_4bit_use_double_quant") else 0.5625
    if quantisation.get("load_in_8bit"):
        return 1.0
    # GPTQ and AWQ, whose scales take about a sixth of a bit. The other kinds are unpacked as they load.
    return (quantisation["bits"] + 0.16) / 8 if quantisation.get("bits") else None


def room(device: torch.device, with_swap: bool = False) -> int | None:
    """The bytes that this rank may take: of its GPU, or its part of the node's main memory."""
    if device.type == "cuda":
        return hardware.free_memory(device)
    available = hardware.free_main_memory(with_swap)
    return None if available is None else available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def in_units(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def ways_to_shrink(options: Options) -> str:
    lora = "--lora, " if options.trains and not options.lora else ""
    return "a smaller model" if options.load_in_4bit else f"{lora}--load-in-4bit or a smaller model"


def plan_one_rank(footprint: Footprint, length: int, options: Options, group: RankGroup) -> Plan:
    """Plan the passes, or refuse in time. In main memory the kernel would kill the rank, with no word of why."""
    free = room(group.device, with_swap=True)
    if free is not None and footprint.total > free:
        ranks = max(group.size, -(-footprint.total // max(1, free)))
        split = f"each of {ranks} ranks needs about {in_units(footprint.total / ranks)}"
        advice = (
            f"This one rank is too small for --split layers: bring back or add nodes, so that {split}"
            if options.split
            else f"With --split layers, {split}"
        )
        counted = "with its gradients and optimizer " if options.trains else ""
        raise TrainError(
            f"The model does not fit in memory: {counted}it needs "
            f"{in_units(footprint.total)}, and {in_units(free)} are free. {advice}. Or use {ways_to_shrink(options)}."
        )
    free = room(group.device)
    plan = footprint.plan(length, math.inf if free is None else free, group.device.type == "cpu")
    if plan.checkpointing and not options.gradient_checkpointing:
        warn(f"rank {group.rank} has no room for a sample of {length} tokens, so it uses gradient checkpointing")
    return plan
