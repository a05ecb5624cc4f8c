"""PowerSGD (Vogels et al., 2019): send a low-rank sketch of each gradient, and carry what it misses forward.

It takes two all-reduces a step, whatever the model. torch's own hook aborts on Gloo with several buckets.
"""

import torch

from ..group import RankGroup
from ..weights import Weights
from .base import Sync


def _compresses(gradient: torch.Tensor, rank: int) -> bool:
    rows = len(gradient) if gradient.dim() > 1 else 1
    return 2 * rank * (rows + gradient.numel() // rows) < gradient.numel()


class PowerSGD(Sync):
    name = "powersgd"

    def __init__(self, weights: Weights, group: RankGroup, rank: int) -> None:
        super().__init__(weights, group)
        gradients = weights.views(weights.gradient)
        self._whole = [each.view(-1) for each in gradients if not _compresses(each, rank)]
        self._matrices = [each.view(len(each), -1) for each in gradients if _compresses(each, rank)]
        # What earlier sketches missed. It differs by rank, so a checkpoint leaves it out.
        self._owed = [torch.zeros_like(each) for each in self._matrices]
        # Both factors lie transposed, as `rank` long rows, which multiplies faster.
        left = [rank * each.shape[0] for each in self._matrices]
        right = [rank * each.shape[1] for each in self._matrices]
        self._first = torch.zeros(sum(left) + sum(map(len, self._whole)), device=weights.device)
        parts = self._first.split(left + [len(each) for each in self._whole])
        self._left = [part.view(rank, -1) for part in parts[: len(left)]]
        self._whole_sums = parts[len(left) :]
        noise = torch.rand(sum(right), generator=torch.Generator().manual_seed(0)) - 0.5
        self._noise = noise.to(weights.device)
        self._second = self._noise.clone()
        self._right = [part.view(rank, -1) for part in self._second.split(right)] if right else []

    def reduce(self, scale: float) -> None:
        # A factor that has become zero, as with LoRA's first gradients, would never find a direction again.
        self._second.add_(self._noise, alpha=1e-12)
        for gradient, owed, left, right in zip(self._matrices, self._owed, self._left, self._right, strict=True):
            owed.add_(gradient, alpha=1 / scale)
            torch.mm(torch.nn.functional.normalize(right, eps=1e-30), owed.T, out=left)
        for gradient, total in zip(self._whole, self._whole_sums, strict=True):
            total.copy_(gradient)
        self.group.sum(self._first)
        for gradient, total in zip(self._whole, self._whole_sums, strict=True):
            gradient.copy_(total)
        if not self._matrices:
            return
        for owed, left, right in zip(self._owed, self._left, self._right, strict=True):
            left.copy_(_orthonormal_rows(left))
            torch.mm(left, owed, out=right)
            owed.addmm_(left.T, right, alpha=-1)
        self.group.sum(self._second)
        for gradient, left, right in zip(self._matrices, self._left, self._right, strict=True):
            torch.mm(left.T * scale, right, out=gradient)

    def state(self) -> dict[str, torch.Tensor]:
        return {f"powersgd/right-{len(self._second)}": self._second} if self._matrices else {}

    def bytes_per_step(self) -> float:
        return 4 * (len(self._first) + len(self._second))


def _orthonormal_rows(rows: torch.Tensor) -> torch.Tensor:
    # On the CPU in double precision: unlike GPUs could pick unlike bases for nearly dependent rows.
    basis: torch.Tensor = torch.linalg.qr(rows.T.to("cpu", torch.float64)).Q.T
    return basis
