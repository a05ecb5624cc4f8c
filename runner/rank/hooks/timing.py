"""Times the parts of an unchanged script's steps: loading, passes, the optimizer and waiting.

It wraps methods of classes, and puts nothing on a module, so a model is copied, pickled and compiled as before.
On a GPU the host runs ahead of the work. There each mark is a CUDA event, which is read once it has happened.
"""

import atexit
import collections
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import IterableDataset, dataloader

from ..reports import Fix, Setup, StepReporter, StepTimes
from .balance_limits import obstacle, running_trainer
from .steps import clock, compile_check

P = ParamSpec("P")
DATA, PASSES, UPDATE, SYNC, WAITING, OTHER = range(6)
"""The parts of a step, as `StepTimes` describes them."""
_WARM_UP_STEPS = 2
"""The first step compiles and allocates, and in the second DDP rearranges its buckets."""
_MOST_MARKS = 10_000
_FEWEST_TO_COMPRESS = 2**16
"""A gradient of fewer numbers takes under 2 ms on 1 Gbit. It waits for round trips, which fp16 does not shorten."""
_after_backward = torch.autograd.Variable._execution_engine.queue_callback
_is_compiling = compile_check(torch)
# Unlike torch.compiler.disable, it does not import the compiler until it is called.
_outside_graphs = torch._disable_dynamo  # type: ignore[attr-defined]


class HostTimer:
    def mark(self) -> Any:
        return time.perf_counter()

    def has_passed(self, mark: Any) -> bool:
        return True

    def between(self, first: Any, second: Any) -> float:
        return float(second - first)

    def is_recording_graph(self) -> bool:
        return False


class CudaTimer(HostTimer):
    """Marks places in the GPU's queue of work. It never waits for the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def has_passed(self, mark: Any) -> bool:
        return bool(mark.query())

    def between(self, first: Any, second: Any) -> float:
        # Marks on two streams may pass in either order.
        return max(0.0, float(first.elapsed_time(second)) / 1000)

    def is_recording_graph(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


def _harmless(method: Callable[Concatenate["Stopwatch", P], None]) -> Callable[Concatenate["Stopwatch", P], None]:
    """A failure in `method` ends the timing, and training goes on."""

    def guarded(self: "Stopwatch", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not self.running:
            return
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            self.stop()
            with contextlib.suppress(OSError):
                os.write(2, f"rankdeck: steps are no longer timed ({type(error).__name__}: {error})\n".encode())

    return guarded


class Stopwatch:
    """Notes each moment at which the rank turns from one part of a step to another."""

    def __init__(self) -> None:
        self.running = False
        self.is_balancing = False
        """While this is set every step is timed, and not only those that are reported."""
        self.newest: StepTimes | None = None
        self._timer = HostTimer()
        self._reporter = StepReporter(Setup(world=1))
        self._passes = 0
        self._thread = 0
        self._part = self._between_passes = OTHER
        self._marks: list[tuple[int, Any]] = []
        """The part that began at each mark of the present step. Empty if this step is not timed."""
        self._unread: collections.deque[tuple[int, int, list[tuple[int, Any]]]] = collections.deque()
        self._models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._new_hooks: list[_LastGradient] = []
        self._sync_is_queued = False
        self._loader: tuple[int, bool] | None = None

    def start(self) -> None:
        self._watch_models()
        register_optimizer_step_pre_hook(lambda optimizer, *_: self._around_update(optimizer, UPDATE))
        register_optimizer_step_post_hook(lambda optimizer, *_: self._around_update(optimizer, OTHER))
        clock.listeners.append(self._end_step)
        os.register_at_fork(after_in_child=self.stop)
        atexit.register(self.finish)
        self.running = True

    def stop(self) -> None:
        self.running = False

    def _turn_to(self, part: int) -> None:
        if self._marks and part != self._part:
            self._mark(part)
        self._part = part

    @_harmless
    def _mark(self, part: int) -> None:
        # A mark would become a part of the graph.
        if self._timer.is_recording_graph():
            self._marks = []
        else:
            self._marks.append((part, self._timer.mark()))
        # A script that has stopped stepping, such as in a long evaluation, must not fill the memory.
        if len(self._marks) > _MOST_MARKS:
            self._marks = []

    @contextlib.contextmanager
    def during(self, part: int) -> Iterator[None]:
        """Count the time inside as that part of the step."""
        before = self._part
        self._turn_to(part)
        try:
            yield
        finally:
            self._turn_to(before)

    def _time(self, owner: type, name: str, part: int, note: Callable[[Any], None] = lambda _: None) -> None:
        """Count the training thread's calls of a method as `part`. `note` gets the instance."""
        original = getattr(owner, name)

        @_outside_graphs
        def timed(instance: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._marks or threading.get_ident() != self._thread:
                return original(instance, *args, **kwargs)
            note(instance)
            with self.during(part):
                return original(instance, *args, **kwargs)

        @functools.wraps(original)
        def choose(*args: Any, **kwargs: Any) -> Any:
            return (timed if _is_compiling() or self._marks else original)(*args, **kwargs)

        setattr(owner, name, choose)

    def _watch_models(self) -> None:
        """Mark the start of each DDP pass. DDP first broadcasts the buffers, so an early rank waits there."""
        original: Callable[..., Any] = DistributedDataParallel._pre_forward

        @_outside_graphs
        def timed(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
            before, trains = self._part, torch.is_grad_enabled()
            if trains and model not in self._models:
                self._meet(model)
            self._turn_to(WAITING)
            inputs = original(model, *args, **kwargs)
            self._turn_to(PASSES if trains else before)
            return inputs

        @functools.wraps(original)
        def choose(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
            # With its Python reducer DDP is meant to compile into whole graphs, which a mark or a hook would break.
            is_timed = not getattr(model, "_use_python_reducer", False) and (
                _is_compiling() or self._marks or model not in self._models
            )
            return (timed if is_timed else original)(model, *args, **kwargs)

        DistributedDataParallel._pre_forward = choose  # type: ignore[method-assign,assignment]

    @_harmless
    def _meet(self, model: DistributedDataParallel) -> None:
        self._models.add(model)
        self._new_hooks.append(_LastGradient(model, self._gradients_done))
        self._marks = []

    @_harmless
    def _gradients_done(self) -> None:
        # The engine runs its callbacks in order. DDP is about to queue its own, which waits for the all-reduces.
        if self._marks and not self._sync_is_queued:
            self._sync_is_queued = True
            _after_backward(self._begin_sync)

    @_harmless
    def _begin_sync(self) -> None:
        self._passes, self._sync_is_queued = self._passes + 1, False
        self._turn_to(SYNC)
        _after_backward(self._end_sync)

    def _end_sync(self) -> None:
        self._turn_to(self._between_passes)

    def _around_update(self, optimizer: torch.optim.Optimizer, part: int) -> None:
        # A compiled update must stay one graph.
        if _is_compiling() or (self._thread and not self._marks):
            return
        if not self._thread:
            self._prepare(optimizer)
        # Lightning and L-BFGS run their passes inside the optimizer's step.
        self._between_passes = part
        self._turn_to(part)

    @_harmless
    def _end_step(self, step: int) -> None:
        self._part = OTHER
        is_wanted = step >= _WARM_UP_STEPS and (self.is_balancing or self._reporter.wants(step + 1))
        if is_wanted or self._marks or self._unread or self._new_hooks or step == 1:
            self._close_marks(step, is_wanted)
        self._reporter.stepped(step)

    def _close_marks(self, step: int, next_is_wanted: bool) -> None:
        if self._marks:
            self._mark(OTHER)
        if self._timer.is_recording_graph():
            return
        while self._new_hooks:
            self._new_hooks.pop().keep_last()
        if self._marks:
            self._unread.append((step, self._passes, self._marks))
        if step in (1, _WARM_UP_STEPS + 1):
            self._reporter.setup = self._setup()
        self._passes, self._sync_is_queued = 0, False
        self._marks = (self._marks[-1:] or [(OTHER, self._timer.mark())]) if next_is_wanted else []
        self._read()

    @_harmless
    def _prepare(self, optimizer: torch.optim.Optimizer) -> None:
        """Choose the timer and wrap the loader. The first optimizer step shows the device and the training thread."""
        self._thread = threading.get_ident()
        weights = [each for model in self._models for each in model.parameters()]
        weights += [each for group in optimizer.param_groups for each in group["params"]]
        if device := next((each.device for each in weights if each.is_cuda), None):
            self._timer = CudaTimer(device)
        self._time(dataloader._BaseDataLoaderIter, "__next__", DATA, self._note_loader)
        # The Hugging Face Trainer gathers token counts before its passes, and TRL gathers metrics inside them.
        if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
            self._time(accelerator, "gather", WAITING)

    @_harmless
    def _note_loader(self, iterator: Any) -> None:
        # Each worker of a stream may repeat the whole of it, so more of them are no safe advice.
        self._loader = self._loader or (iterator._num_workers, not isinstance(iterator._dataset, IterableDataset))

    def _setup(self) -> Setup:
        trainer, models = running_trainer(), list(self._models)
        workers, can_add_workers = self._loader or (0, False)
        is_open: dict[Fix, bool] = {
            "workers": can_add_workers,
            "balance": bool(trainer and not self.is_balancing and not obstacle(trainer)),
            "fp16": any(map(_gains_from_fp16, models)),
            "accumulation": bool(models),
            "fewer-nodes": bool(models),
        }
        return Setup(
            world=dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1")),
            program="transformers" if trainer else "script",
            fixes=tuple(fix for fix in is_open if is_open[fix]),
            loader_workers=workers,
            cores=max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))),
        )

    def _read(self) -> None:
        """Add up the steps whose marks have all passed."""
        while self._unread and all(self._timer.has_passed(mark) for _, mark in reversed(self._unread[0][2])):
            step, passes, marks = self._unread.popleft()
            parts = [0.0] * (OTHER + 1)
            for (part, begun), (_, ended) in itertools.pairwise(marks):
                parts[part] += self._timer.between(begun, ended)
            self.newest = StepTimes(
                step=step,
                samples=passes,
                seconds=sum(parts),
                data=parts[DATA] if self._loader else None,
                passes=parts[PASSES] if passes else None,
                update=parts[UPDATE],
                sync=parts[SYNC] if passes else None,
                waiting=parts[WAITING],
            )
            self._reporter.add(self.newest)

    @_harmless
    def finish(self) -> None:
        self._read()
        self._reporter.flush()


class _LastGradient:
    """Calls `done` in each backward pass, as the model's last gradient is finished.

    Which one comes last shows only by watching, so at first every parameter has a hook.
    """

    def __init__(self, model: DistributedDataParallel, done: Callable[[], None]) -> None:
        self._done, self._last = done, 0
        self._hooks = [
            each.register_post_accumulate_grad_hook(functools.partial(self._finished, number))
            for number, each in enumerate(each for each in model.parameters() if each.requires_grad)
        ]

    def _finished(self, number: int, _: torch.Tensor) -> None:
        self._last = number
        self._done()

    def keep_last(self) -> None:
        for number, hook in enumerate(self._hooks):
            if number != self._last:
                hook.remove()


def _gains_from_fp16(model: DistributedDataParallel) -> bool:
    has_hook = model._get_ddp_logging_data().get("comm_hook")
    wide = (each.numel() for each in model.parameters() if each.requires_grad and each.element_size() > 2)
    return not has_hook and sum(wide) >= _FEWEST_TO_COMPRESS


stopwatch = Stopwatch()
