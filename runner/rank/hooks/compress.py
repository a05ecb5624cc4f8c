"""`compress = "fp16"` or `"powersgd"`: gives every DistributedDataParallel of a script a communication hook."""

# No `from __future__ import annotations`: DDP compares a hook's annotations with the real types.

import atexit
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn import Embedding, EmbeddingBag
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from .sketch import Sketch

_POWERSGD_RANK = 4


class Compression:
    """Waits for the script to build a DDP model, and hooks it at its first forward pass.

    By then a script with a hook of its own has registered it, and DDP refuses a second one.
    """

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._told: set[str] = set()

    def install(self) -> None:
        register_module_module_registration_hook(self._watch)
        register_optimizer_step_post_hook(lambda *_: self._tell_if_unused())
        atexit.register(self._tell_if_unused)

    def _watch(self, parent: torch.nn.Module, name: str, _: torch.nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":

            def at_first_pass(model: DistributedDataParallel, _: Any) -> None:
                # A copy of the model, as for a moving average, carries this hook too.
                if model is parent:
                    handle.remove()
                    self._tell(self._hook(model))

            handle = parent.register_forward_pre_hook(torch.compiler.disable(at_first_pass))

    def _hook(self, model: DistributedDataParallel) -> str:
        """Register the hook where it can help, and return what to tell the user."""
        if dist.get_world_size(model.process_group) == 1:
            return "has no effect: one rank sends nothing"
        if self._mode == "fp16" and all(each.element_size() <= 2 for each in model.parameters() if each.requires_grad):
            return "has no effect: the gradients already have 16 bits"
        if any(isinstance(each, Embedding | EmbeddingBag) and each.sparse for each in model.modules()):
            return "has no effect: the model has sparse gradients"
        # DDP keeps what it is given here, and a group cannot be pickled.
        group = None if model.process_group is dist.group.WORLD else model.process_group
        try:
            model.register_comm_hook(group, fp16_compress_hook if self._mode == "fp16" else _PowerSGDHook(group))
        except RuntimeError:
            return "has no effect: the script has a communication hook of its own, which stays"
        return "is on: gradients are compressed before they are sent"

    def _tell_if_unused(self) -> None:
        if not self._told:
            self._tell("has had no effect: the script has called no DistributedDataParallel model")

    def _tell(self, outcome: str) -> None:
        if outcome not in self._told and os.environ.get("RANK", "0") == "0":
            print(f'rankdeck: compress = "{self._mode}" {outcome}', file=sys.stderr, flush=True)
        self._told.add(outcome)


class _PowerSGDHook:
    """Averages a bucket before it returns, so that all ranks start their all-reduces in the same order."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.__name__ = self.__qualname__ = "powersgd"  # DDP asks for them, as it expects a function.
        self._group = group
        self._buckets: dict[int, tuple[list[int], Sketch]] = {}

    def __call__(self, _: object, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        parameters, gradients = [*map(id, bucket.parameters())], bucket.gradients()
        known, sketch = self._buckets.pop(bucket.index(), (None, None))
        # DDP rearranges its buckets after the first step.
        if not sketch or known != parameters:
            sketch = Sketch(gradients, _POWERSGD_RANK, lambda tensor: dist.all_reduce(tensor, group=self._group))
        bucket.buffer().div_(dist.get_world_size(self._group))
        sketch.sum(gradients)
        # A GradScaler skips a step that overflows. What is carried over from it would spoil every later one.
        if sketch.second.isfinite().all():
            self._buckets[bucket.index()] = parameters, sketch
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Stay out of a model that is copied or pickled, so that it loads where there is no rankdeck."""
        return object, ()
