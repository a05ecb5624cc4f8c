"""The weights that are trained, their gradient as one flat tensor, and their optimizer."""

import math

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from .group import RankGroup


def adamw(parameters: list[torch.nn.Parameter], weight_decay: float) -> torch.optim.AdamW:
    groups = [
        {"params": [each for each in parameters if each.dim() > 1], "weight_decay": weight_decay},
        {"params": [each for each in parameters if each.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=parameters[0].is_cuda or torch.__version__ >= "2.4")


class Weights:
    """The trained parameters. Frozen ones are not here, so they are never sent or saved."""

    def __init__(self, model: torch.nn.Module, weight_decay: float) -> None:
        # Last layer first: the order in which the backward pass finishes gradients.
        named = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
        self.named = dict(reversed(named))
        self.parameters = list(self.named.values())
        self.device = self.parameters[0].device
        self.gradient = torch.zeros(sum(each.numel() for each in self.parameters), device=self.device)
        self.optimizer = adamw(self.parameters, weight_decay)
        for parameter, gradient in zip(self.parameters, self.views(self.gradient), strict=True):
            parameter.grad = gradient
            # Made now, so that memory runs out in a pass, which can shrink, and not in the first update.
            self.optimizer.state[parameter] = {
                "step": torch.zeros((), device=self.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        self._statistics = {
            f"{prefix}.{name}": buffer
            for prefix, module in model.named_modules()
            if isinstance(module, _BatchNorm)
            for name, buffer in module.named_buffers()
            if buffer.is_floating_point()
        }

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """The parts of a flat tensor, shaped like the parameters."""
        parts = flat.split([each.numel() for each in self.parameters])
        return [part.view(each.shape) for part, each in zip(parts, self.parameters, strict=True)]

    def gradient_norm(self) -> float:
        # dot() is several times faster than norm() on the CPU, but adds up in fp32. Over a whole model it would be
        # off by a percent, and by another on each kind of processor, so that ranks would clip differently.
        squares = torch.stack([torch.dot(part, part) for part in self.gradient.split(2**20)])
        return math.sqrt(squares.double().sum())

    def update(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()

    def are_finite(self) -> bool:
        # A sum needs no memory, where isfinite() makes copies of the largest matrix.
        return all(math.isfinite(each.detach().sum()) for each in self.parameters)

    def average_statistics(self, group: RankGroup) -> None:
        """Average batch norm's running figures over the ranks. Training does not read them, so this can be rare."""
        buffers = list(self._statistics.values())
        if buffers and group.size > 1:
            flat = torch.cat(buffers) / group.size
            group.sum(flat)
            for buffer, mean in zip(buffers, flat.split([len(each) for each in buffers]), strict=True):
                buffer.copy_(mean)

    def state(self) -> dict[str, torch.Tensor]:
        """The live tensors that a checkpoint holds: writing to them restores it."""
        state = {f"model/{name}": each.detach() for name, each in (self.named | self._statistics).items()}
        for name, parameter in self.named.items():
            state |= {f"adamw/{name}/{key}": value for key, value in self.optimizer.state[parameter].items()}
        return state
