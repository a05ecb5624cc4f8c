"""Runs a batch through the stages, as micro-batches that keep all of them busy.

After a warm-up, a rank takes turns at one forward and one backward pass, so few micro-batches hold memory at a time.
Receives are posted early and sends are not waited for, so transfers run while the rank computes.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .. import hardware
from ..group import RankGroup
from ..loss import Scorer
from ..passes import in_parts, smaller_pass
from ..task import Batch, Samples, Totals
from .deal import micro_batches_under_way
from .stage import Stage

_RECEIVES_AHEAD = 2


class Pipeline:
    """Takes the place of `Passes`. Every rank is given the whole batch, and only the last has a loss."""

    def __init__(self, stage: Stage, group: RankGroup, size: int, batch_size: int) -> None:
        self.size = size
        """Samples in a micro-batch. It is 0 once even one did not fit."""
        self._stage, self._group, self._batch_size = stage, group, batch_size
        embedding = stage.base.get_submodule(stage.outline.embedding)
        self._trains_embedding = any(group.gather(any(each.requires_grad for each in embedding.parameters())))
        self._score = Scorer(stage.model)
        stage.model.train()

    def train(self, samples: Samples, ids: list[int], factor: float, before_last: Callable[[], None]) -> Totals | None:
        """Add the gradient of `factor` times the summed loss. None means that some rank's memory ran out."""
        totals = Totals()
        return totals if self._run(samples, ids, factor, totals) else None

    def evaluate(self, samples: Samples, ids: list[int]) -> Totals | None:
        """The summed loss and right answers. None means that not even one sample fits in memory."""
        batches = in_parts(ids, self._batch_size)
        self._stage.model.eval()
        with torch.no_grad():
            totals = Totals()
            while self.size and not all(self._run(samples, batch, None, totals) for batch in batches):
                totals = Totals()
        self._stage.model.train()
        return totals if self.size else None

    def _run(self, samples: Samples, ids: list[int], factor: float | None, totals: Totals) -> bool:
        start = time.perf_counter()
        parts = in_parts(ids, self.size)
        batches = [samples.load(part) for part in parts]
        totals.data_seconds += time.perf_counter() - start
        flow = _Flow(self._stage, self._score, self._group, batches, factor, totals)
        flow.run(self._trains_embedding)
        start = time.perf_counter()
        failed = [rank for rank, (flag,) in enumerate(self._group.exchange([flow.out_of_memory])) if flag]
        totals.idle_seconds += time.perf_counter() - start
        if failed:
            del flow
            largest = max(map(len, parts))
            self.size = smaller_pass(self._stage.base, largest, failed[0], quiet=self._group.rank > 0)
        return not failed


class _Flow:
    """One batch on one rank. With no `factor` it runs forward only.

    A rank that runs out of memory goes on sending, zeros, so that no other waits for it.
    """

    def __init__(
        self, stage: Stage, score: Scorer, group: RankGroup, batches: list[Batch], factor: float | None, totals: Totals
    ) -> None:
        self.out_of_memory = False
        self._stage, self._group, self._batches, self._factor, self._totals = stage, group, batches, factor, totals
        self._score = score
        self._under_way = micro_batches_under_way(group.rank, group.size)
        self._arriving: dict[tuple[int, int], tuple[torch.Tensor, Any]] = {}
        self._leaving: deque[Any] = deque()
        self._kept: dict[int, tuple[torch.Tensor | None, torch.Tensor]] = {}
        self._tokens = torch.cat([inputs["input_ids"].flatten() for inputs, _ in batches]).unique()
        self._rows: torch.Tensor | None = None
        """With a tied embedding, on the first and the last rank: its rows for `_tokens`."""

    def run(self, trains_embedding: bool) -> None:
        count, trains = len(self._batches), self._factor is not None
        returns_rows = self._stage.outline.tied and trains and trains_embedding
        if self._stage.outline.tied:
            self._pass_rows(returns_rows)
        for turn in range(count + self._under_way - 1):
            if turn < count:
                self._forward(turn)
            if trains and turn >= self._under_way - 1:
                self._backward(turn - self._under_way + 1)
        if returns_rows:
            self._return_rows()
        while self._leaving:
            self._wait(self._leaving.popleft())

    def _pass_rows(self, with_gradient: bool) -> None:
        """Send the first rank the embedding's rows for this batch, so that the whole matrix never travels."""
        stage, last, tag = self._stage, self._group.size - 1, len(self._batches)
        shape = (len(self._tokens), stage.outline.embedding_width)
        if stage.is_last:
            embedding = stage.base.get_submodule(stage.outline.embedding)
            self._rows = self._guarded(lambda: embedding(self._tokens.to(self._group.device)))
            self._send(self._rows, shape, 0, tag)
            if with_gradient:
                self._expect(shape, 0, tag)
        elif stage.is_first:
            self._expect(shape, last, tag)
            rows = self._take(last, tag)
            self._rows = self._guarded(lambda: rows.to(self._group.device).requires_grad_(with_gradient))

    def _return_rows(self) -> None:
        rows, tag = self._rows, len(self._batches)
        if self._stage.is_first:
            shape = (len(self._tokens), self._stage.outline.embedding_width)
            self._send(None if rows is None else rows.grad, shape, self._group.size - 1, tag)
        elif self._stage.is_last:
            gradient = self._take(0, tag)
            if rows is not None:
                self._guarded(lambda: torch.autograd.backward(rows, gradient.to(rows.device)))

    def _forward(self, index: int) -> None:
        rank, arrived = self._group.rank, None
        if not self._stage.is_first:
            for ahead in range(index, min(len(self._batches), index + 1 + _RECEIVES_AHEAD)):
                self._expect(self._shape(ahead), rank - 1, ahead)
            arrived = self._take(rank - 1, index)
        output = self._guarded(lambda: self._compute(index, arrived))
        if not self._stage.is_last:
            self._send(output, self._shape(index), rank + 1, index)
            if self._factor is not None:
                self._expect(self._shape(index), rank + 1, index)

    def _compute(self, index: int, arrived: torch.Tensor | None) -> torch.Tensor:
        (inputs, labels), device = self._batches[index], self._group.device
        received = None
        if arrived is not None:
            received = arrived.to(device).requires_grad_(self._factor is not None)
        elif self._rows is not None:
            places = torch.searchsorted(self._tokens, inputs["input_ids"])
            received = torch.nn.functional.embedding(places.to(device), self._rows)
        inputs = {name: each.to(device) for name, each in inputs.items()}
        if self._stage.is_last:
            score = self._score(lambda given: self._stage(given, received), inputs, labels, self._factor)
            self._totals.loss += float(score.loss)
            self._totals.correct += float(score.correct)
            output = score.objective
        else:
            output = self._stage(inputs, received)
        if self._factor is not None:
            self._kept[index] = received, output
        return output

    def _backward(self, index: int) -> None:
        rank = self._group.rank
        arrived = None if self._stage.is_last else self._take(rank + 1, index)

        def differentiate() -> torch.Tensor | None:
            received, output = self._kept.pop(index)
            torch.autograd.backward(output, None if arrived is None else arrived.to(output.device))
            return None if received is None or self._stage.is_first else received.grad

        gradient = self._guarded(differentiate)
        if not self._stage.is_first:
            self._send(gradient, self._shape(index), rank - 1, index)

    def _guarded(self, work: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
        """Do the work, unless memory has run out or does so now."""
        if self.out_of_memory:
            return None
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
        self.out_of_memory = True
        self._kept.clear()
        return None

    def _shape(self, index: int) -> tuple[int, ...]:
        """The shape of a micro-batch's hidden states. Every rank loads the same samples, so none need be sent."""
        return *self._batches[index][1].shape, self._stage.outline.width

    def _send(self, tensor: torch.Tensor | None, shape: tuple[int, ...], rank: int, tag: int) -> None:
        dtype = self._stage.dtype
        wire = torch.zeros(shape, dtype=dtype) if tensor is None else tensor.detach().to("cpu", dtype).contiguous()
        self._leaving.append(dist.isend(wire, rank, tag=tag))
        # Older sends have nearly always ended, and waiting for them frees their memory.
        if len(self._leaving) > 2 * self._under_way + _RECEIVES_AHEAD:
            self._wait(self._leaving.popleft())

    def _expect(self, shape: tuple[int, ...], rank: int, tag: int) -> None:
        if (rank, tag) not in self._arriving:
            wire = torch.empty(shape, dtype=self._stage.dtype)
            self._arriving[rank, tag] = wire, dist.irecv(wire, rank, tag=tag)

    def _take(self, rank: int, tag: int) -> torch.Tensor:
        wire, work = self._arriving.pop((rank, tag))
        self._wait(work)
        return wire

    def _wait(self, work: Any) -> None:
        hardware.wait_for_device(self._group.device)
        start = time.perf_counter()
        work.wait()
        self._totals.idle_seconds += time.perf_counter() - start
