"""Measures the ranks, deals out the layers and says what was chosen."""

import math
import time
from dataclasses import dataclass, replace
from itertools import product

import torch

from .. import hardware
from ..errors import TrainError
from ..events import warn
from ..footprint import Footprint, in_units, room, ways_to_shrink
from ..group import RankGroup
from ..options import Options
from .deal import Costs, deal, memory_needed, net_of_waiting
from .outline import Outline

_TIMED_SECONDS = 1.0
_MICRO_BATCHES_A_RANK = 5
"""With S ranks and M micro-batches, the last rank idles for (S-1)/(M+S-1) of a step."""
_USABLE = 0.9
"""The part of free memory that is dealt out, since the figures for a pass are rough."""


@dataclass(frozen=True)
class Choice:
    runs: list[range]
    pass_size: int
    checkpointing: bool


def choose(footprint: Footprint, outline: Outline, longest: int, options: Options, group: RankGroup) -> Choice:
    """Each rank's layers, and the size of a micro-batch. `longest` is the most tokens in a sample."""
    group.barrier()
    speed = _speed(outline.width, group) if options.balance else 1.0
    free = room(group.device)
    everyones = group.exchange([speed, math.inf if free is None else free, options.batch_size])
    speeds, rooms, batch_sizes = (list(column) for column in zip(*everyones, strict=True))
    common = footprint.total - sum(map(footprint.of, outline.parts))
    usable = [each * _USABLE - common for each in rooms]
    costs = _costs(footprint, outline)

    count = _MICRO_BATCHES_A_RANK * group.size
    paces = net_of_waiting(speeds, count) if options.balance else speeds
    most = max(1, min(int(min(batch_sizes)), options.global_batch_size // count))
    for checkpointing, halvings in product(footprint.checkpointing_choices, range(most.bit_length())):
        size = most >> halvings
        if runs := deal(_with_pass(costs, footprint, size, longest, checkpointing), paces, usable):
            break
    else:
        # A pass may yet fit where the rough figures say no, most likely with all ranks equally full.
        by_memory = replace(costs, work=costs.memory)
        runs = deal(by_memory, [max(1.0, each) for each in usable], [each - common for each in rooms])
    if runs is None:
        raise _too_small(costs, common, rooms, options)

    for rank, run in enumerate(runs):
        needed = memory_needed(costs, run, rank, group.size) + common
        of_free = f" of {in_units(rooms[rank])} free" if math.isfinite(rooms[rank]) else ""
        pace = f", speed {speeds[rank] / max(speeds):.0%}" if options.balance else ""
        group.say(f"rank {rank} holds layers {run[0]}-{run[-1]}: {in_units(needed)}{of_free}{pace}")
    if checkpointing and not options.gradient_checkpointing and group.rank == 0:
        warn(f"the ranks have no room for a sample of {longest} tokens, so they use gradient checkpointing")
    return Choice(runs, size, checkpointing)


def _speed(width: int, group: RankGroup) -> float:
    """Matrix products a second, which is where a layer's time goes."""
    side = min(width, 2048)
    dtype, device = hardware.DTYPES[group.precision], group.device
    tokens, weights = (torch.ones(rows, side, dtype=dtype, device=device) for rows in (512, side))
    torch.mm(tokens, weights)
    hardware.wait_for_device(device)
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _TIMED_SECONDS:
        for _ in range(16 if device.type == "cuda" else 1):
            torch.mm(tokens, weights)
            count += 1
        hardware.wait_for_device(device)
    return count / seconds


def _costs(footprint: Footprint, outline: Outline) -> Costs:
    def weights(path: str) -> float:
        return float(sum(each.numel() for each in footprint.skeleton.get_submodule(path).parameters()))

    work, memory = [*map(weights, outline.layers)], [*map(footprint.of, outline.layers)]
    work[-1] += weights(outline.head)
    memory[-1] += footprint.of(outline.head)
    memory[-1 if outline.tied else 0] += footprint.of(outline.embedding)
    return Costs(work, memory)


def _with_pass(costs: Costs, footprint: Footprint, samples: int, length: int, checkpointing: bool) -> Costs:
    scratch = footprint.scratch(samples, length, checkpointing, with_head=False)
    for_loss = footprint.scratch(samples, length, checkpointing) - scratch
    memory = [*costs.memory[:-1], costs.memory[-1] + for_loss]
    return Costs(costs.work, memory, footprint.kept_by_a_layer(samples, length, checkpointing), scratch)


def _too_small(costs: Costs, common: int, rooms: list[float], options: Options) -> TrainError:
    ranks = len(rooms)
    even = deal(replace(costs, work=costs.memory), [1.0] * ranks, [math.inf] * ranks) or []
    needs = [memory_needed(costs, run, rank, ranks) + common for rank, run in enumerate(even)]
    return TrainError(
        f"These {ranks} ranks are too small for the model, even with --split layers. Split evenly, they would need "
        f"{', '.join(map(in_units, needs))}, and they have {', '.join(map(in_units, rooms))} free. "
        f"Bring back or add nodes, or use {ways_to_shrink(options)}."
    )
