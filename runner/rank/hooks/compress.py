"""`compress = "fp16"` or `"powersgd"`: gives every DistributedDataParallel of a script a communication hook."""

# No `from __future__ import annotations`: DDP compares a hook's annotations with the real types.

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn import Embedding, EmbeddingBag
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from .sketch import Sketch
from .timing import stopwatch

_POWERSGD_RANK = 4


class Compression:
    """Waits for the script to build a DDP model, and hooks it at its first forward pass.

    By then a script with a hook of its own has registered it, and DDP refuses a second one.
    """

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._told: set[str] = set()
        self._loss_scale = _LossScale()

    def install(self) -> None:
        register_module_module_registration_hook(self._watch)
        register_optimizer_step_post_hook(lambda *_: self._tell_if_unused())
        atexit.register(self._tell_if_unused)
        if self._mode == "powersgd":
            self._loss_scale.install()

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
        group = model.process_group
        hook = _HalfHook(group) if self._mode == "fp16" else _PowerSGDHook(group, self._loss_scale)
        try:
            model.register_comm_hook(None, hook)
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


class _LossScale:
    """The factor by which the script's GradScaler made the latest loss, and so its gradients, too large."""

    def __init__(self) -> None:
        self._scaler: Any = None

    def install(self) -> None:
        # torch has no hook for this. The class moved to torch.amp in 2.3.
        kind: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        scale = kind.scale

        @functools.wraps(scale)
        def noting(scaler: Any, *arguments: Any, **named: Any) -> Any:
            self._scaler = scaler
            return scale(scaler, *arguments, **named)

        kind.scale = noting

    def __call__(self) -> float:
        return float(self._scaler.get_scale() or 1) if self._scaler else 1.0


class _Hook:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.__name__ = self.__qualname__ = type(self).__name__  # DDP asks for them, as it expects a function.
        self._group = group

    def _reduce_now(self, tensor: torch.Tensor, operation: Any = dist.ReduceOp.SUM) -> None:
        # This holds up the backward pass, and is no computing.
        with stopwatch.syncing():
            dist.all_reduce(tensor, op=operation, group=self._group)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Stay out of a model that is copied or pickled, so that it loads where there is no rankdeck."""
        return object, ()


class _HalfHook(_Hook):
    """Sends fp16. Its range is narrow, so the ranks first agree on a power of two that fits each gradient into it."""

    def __call__(self, _: object, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer, ranks = bucket.buffer(), dist.get_world_size(self._group)
        gradients = [each for each in bucket.gradients() if each.numel()]
        if buffer.element_size() <= 2 or not gradients:
            return self._sum(buffer.div_(ranks), lambda summed: summed.value()[0])
        largest = torch.stack([each.abs().amax() for each in gradients]).nan_to_num(0, 0)
        self._reduce_now(largest, dist.ReduceOp.MAX)
        # The sum over all ranks then stays below 2**15. The limit keeps the factors themselves finite.
        factors = (15 - (ranks - 1).bit_length() - largest.frexp().exponent).clamp(max=100).to(buffer.dtype).exp2()
        for gradient, factor in zip(gradients, factors, strict=True):
            gradient.mul_(factor)
        sent = buffer.half()

        def unscale(summed: torch.futures.Future[Any]) -> torch.Tensor:
            summed.value()
            buffer.copy_(sent)
            for gradient, divisor in zip(gradients, factors * ranks, strict=True):
                gradient.div_(divisor)
            return buffer

        return self._sum(sent, unscale)

    def _sum(self, tensor: torch.Tensor, then: Callable[[Any], torch.Tensor]) -> torch.futures.Future[torch.Tensor]:
        work: Any = dist.all_reduce(tensor, group=self._group, async_op=True)
        result: torch.futures.Future[torch.Tensor] = work.get_future().then(then)
        return result


class _PowerSGDHook(_Hook):
    """Averages a bucket before it returns, so that all ranks start their all-reduces in the same order."""

    def __init__(self, group: dist.ProcessGroup, loss_scale: _LossScale) -> None:
        super().__init__(group)
        self._loss_scale = loss_scale
        self._buckets: dict[int, tuple[list[int], Sketch]] = {}
        self._overflowed = False

    def __call__(self, _: object, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        # A GradScaler skips a step in which any bucket overflows. Nothing of that step may reach a later one.
        if self._overflowed and bucket.index() == 0:
            self._buckets, self._overflowed = {}, False
        parameters, gradients = [*map(id, bucket.parameters())], bucket.gradients()
        known, sketch = self._buckets.get(bucket.index(), (None, None))
        # DDP rearranges its buckets after the first step.
        if not sketch or known != parameters:
            sketch = Sketch(gradients, _POWERSGD_RANK, self._reduce_now)
            self._buckets[bucket.index()] = parameters, sketch
        bucket.buffer().div_(dist.get_world_size(self._group))
        sketch.sum(gradients, self._loss_scale())
        self._overflowed |= not (sketch.first.isfinite().all() and sketch.second.isfinite().all())
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future
