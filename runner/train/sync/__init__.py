"""The ways in which ranks keep their models together."""

from ..group import RankGroup
from ..options import Options
from ..weights import Weights
from .base import Layers, Sync
from .dense import Dense
from .diloco import DiLoCo
from .powersgd import PowerSGD


def make_sync(mode: str, options: Options, weights: Weights, group: RankGroup) -> Sync:
    if mode == "powersgd":
        return PowerSGD(weights, group, options.powersgd_rank)
    if mode == "layers":
        return Layers(weights, group)
    if mode == "diloco":
        return DiLoCo(weights, group, options.diloco_steps)
    return Dense(weights, group, half=mode == "fp16")
