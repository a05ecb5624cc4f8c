"""The memory that a language model needs, worked out before any of it is loaded."""

import os

import torch

from . import hardware
from .errors import TrainError
from .group import RankGroup
from .lora import lora_targets
from .model_source import ModelSource
from .options import Options

_TRAINED_BYTES = 16
"""A weight, its gradient and AdamW's two moments, in fp32."""
_QUANTISED_BYTES = 0.516
"""NF4, with its scales."""


class Footprint:
    """Counts weights, gradients and the optimizer's state. A pass needs more, so this is the least."""

    def __init__(self, source: ModelSource, options: Options, precision: str) -> None:
        self.skeleton = model = source.skeleton()
        quantised = options.load_in_4bit or source.quantisation
        targets = lora_targets(model, options) if options.lora else []
        self._bytes: dict[str, float] = {}
        for name, weight in model.named_parameters():
            path = name.rpartition(".")[0]
            module = model.get_submodule(path)
            is_linear = weight.dim() == 2 and not isinstance(module, torch.nn.Embedding)
            is_linear = is_linear and module is not model.get_output_embeddings()
            frozen = (
                _QUANTISED_BYTES
                if quantised and weight.dim() > 1 and _is_inner(name)
                else source.dtype(precision).itemsize
            )
            self._bytes[name] = weight.numel() * (frozen if options.lora else _TRAINED_BYTES)
            if is_linear and (targets is None or any(f".{path}".endswith(f".{each}") for each in targets)):
                self._bytes[name] += options.lora_r * sum(weight.shape) * _TRAINED_BYTES
        self.total = round(sum(self._bytes.values()))

    def of(self, path: str) -> int:
        """The bytes of one module. A tied weight counts under its first name."""
        return round(sum(size for name, size in self._bytes.items() if name.startswith(f"{path}.")))


def _is_inner(name: str) -> bool:
    """Whether a parameter lies in a numbered layer. Embeddings and the head do not, and are not quantised."""
    return any(part.isdigit() for part in name.split("."))


def room(device: torch.device, with_swap: bool = False) -> int | None:
    """The bytes that this rank may take: of its GPU, or its part of the node's main memory."""
    if device.type == "cuda":
        return hardware.free_memory(device)
    available = hardware.free_main_memory(with_swap)
    return None if available is None else available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def in_units(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def ways_to_shrink(options: Options) -> str:
    flags = "" if options.load_in_4bit else "--load-in-4bit or " if options.lora else "--lora, --load-in-4bit or "
    return f"{flags}a smaller model"


def must_fit_one_rank(footprint: Footprint, options: Options, group: RankGroup) -> None:
    """Refuse in time. In main memory the kernel would kill the rank, with no word of why."""
    free = room(group.device, with_swap=True)
    if free is None or footprint.total <= free:
        return
    ranks = max(group.size, -(-footprint.total // max(1, free)))
    split = f"each of {ranks} ranks needs about {in_units(footprint.total / ranks)}"
    advice = (
        f"This one rank is too small for --split layers: bring back or add nodes, so that {split}"
        if options.split
        else f"With --split layers, {split}"
    )
    raise TrainError(
        f"The model does not fit in memory: with its gradients and optimizer it needs {in_units(footprint.total)}, "
        f"and {in_units(free)} are free. {advice}. Or use {ways_to_shrink(options)}."
    )
