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
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

_POWERSGD_RANK = 4
_PLAIN_STEPS = 3
"""DDP rearranges its buckets during the first steps, and PowerSGD keeps state for each bucket."""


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
        try:
            if self._mode == "fp16":
                model.register_comm_hook(model.process_group, fp16_compress_hook)
            else:
                state = PowerSGDState(
                    model.process_group,
                    matrix_approximation_rank=_POWERSGD_RANK,
                    start_powerSGD_iter=_PLAIN_STEPS,
                    orthogonalization_epsilon=1e-8,
                )
                model.register_comm_hook(state, _powersgd_in_order)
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


def _powersgd_in_order(state: PowerSGDState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """torch's PowerSGD hook, one bucket at a time.

    It starts each bucket's later all-reduces from callbacks. With several buckets under way, ranks would start
    them in different orders, and Gloo would abort.
    """
    future = powerSGD_hook(state, bucket)
    if not future.wait().sum(dtype=torch.float32).isfinite():
        # A GradScaler skips a step that overflows. What is carried over from it would spoil every later one.
        for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
            memory.pop(bucket.index(), None)
    return future
