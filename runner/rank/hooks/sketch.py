"""PowerSGD (Vogels et al., 2019): send a low-rank sketch of each gradient, and carry what it misses forward.

torch has a hook for it, which aborts on Gloo with several buckets, and copies each bucket twice a step.
"""

from collections.abc import Callable, Sequence

import torch


class Sketch:
    """Sums gradients of the shapes of `like` over all ranks, in two calls of `all_reduce`."""

    def __init__(self, like: Sequence[torch.Tensor], rank: int, all_reduce: Callable[[torch.Tensor], object]) -> None:
        self._rank, self._all_reduce = rank, all_reduce
        matrices, whole = self._sorted(like)
        device = like[0].device
        # What earlier sketches missed. It differs by rank.
        self._owed = [torch.zeros_like(each, dtype=torch.float32) for each in matrices]
        # Both factors lie transposed, as `rank` long rows, which multiplies faster.
        left = [rank * each.shape[0] for each in matrices]
        right = [rank * each.shape[1] for each in matrices]
        self.first = torch.zeros(sum(left) + sum(map(len, whole)), dtype=torch.float32, device=device)
        """What is sent first: the left factors, and the gradients that are too small to compress."""
        parts = self.first.split(left + [len(each) for each in whole])
        self._left = [part.view(rank, -1) for part in parts[: len(left)]]
        self._whole_sums = parts[len(left) :]
        generator = torch.Generator().manual_seed(0)
        self._noise = (torch.rand(sum(right), generator=generator, dtype=torch.float32, device="cpu") - 0.5).to(device)
        self.second = self._noise.clone()
        """The right factors. They are alike on all ranks, and the next step starts from them."""
        self._right = [part.view(rank, -1) for part in self.second.split(right)] if right else []

    def _sorted(self, gradients: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Views of those that are worth compressing, as matrices, and of the others, flat."""
        matrices, whole = [], []
        for each in gradients:
            rows = len(each) if each.dim() > 1 and each.numel() else 1
            if 2 * self._rank * (rows + each.numel() // rows) < each.numel():
                matrices.append(each.view(rows, -1))
            else:
                whole.append(each.view(-1))
        return matrices, whole

    def sum(self, gradients: Sequence[torch.Tensor], scale: float = 1.0) -> None:
        """Replace each gradient by about its sum. They are, and stay, `scale` times too large."""
        matrices, whole = self._sorted(gradients)
        # A factor that has become zero, as with LoRA's first gradients, would never find a direction again.
        self.second.add_(self._noise, alpha=1e-12)
        for gradient, owed, left, right in zip(matrices, self._owed, self._left, self._right, strict=True):
            owed.add_(gradient, alpha=1 / scale)
            torch.mm(torch.nn.functional.normalize(right, eps=1e-30), owed.T, out=left)
        for gradient, total in zip(whole, self._whole_sums, strict=True):
            total.copy_(gradient)
        self._all_reduce(self.first)
        for gradient, total in zip(whole, self._whole_sums, strict=True):
            gradient.copy_(total)
        if not matrices:
            return
        for owed, left, right in zip(self._owed, self._left, self._right, strict=True):
            left.copy_(_orthonormal_rows(left))
            torch.mm(left, owed, out=right)
            owed.addmm_(left.T, right, alpha=-1)
        self._all_reduce(self.second)
        for gradient, left, right in zip(matrices, self._left, self._right, strict=True):
            torch.mm((left.T * scale).to(gradient.dtype), right.to(gradient.dtype), out=gradient)


def _orthonormal_rows(rows: torch.Tensor) -> torch.Tensor:
    # On the CPU in double precision: unlike GPUs could pick unlike bases for nearly dependent rows.
    basis: torch.Tensor = torch.linalg.qr(rows.T.to("cpu", torch.float64)).Q.T
    return basis
