"""Warns while a GPU of the run is full under WSL2, where Windows spills into RAM and raises no error."""

import asyncio
from collections.abc import Collection

from ..machine.sampler import is_wsl
from ..model.record import Notice
from .context import KeeperContext

_CAUSE = "wsl-gpu-spill"
_INTERVAL = 10.0
_FIX = "Lower the batch size or sequence length, or close what uses the GPU in Windows."


async def warn_of_spills(context: KeeperContext, gpus: Collection[str] | None) -> None:
    """Watch the GPUs named in `gpus` until cancelled. Outside WSL2, or with no GPU, it returns at once."""
    if not gpus or not is_wsl():
        return
    from ..machine.gpus import Gpus

    cards = Gpus()
    full_before: set[int] = set()
    while True:
        await asyncio.sleep(_INTERVAL)
        readings = await asyncio.to_thread(cards.read)
        full = {gpu.index for gpu in readings if gpu.is_full and (gpu.uuid or str(gpu.index)) in gpus}
        # A single reading may be a passing peak.
        if lasting := full & full_before:
            text = f"GPU {min(lasting)} is full, so WSL2 is probably spilling into RAM"
            detail = "Windows raises no out-of-memory error. Training goes on, many times slower."
            context.notify(Notice(_CAUSE, context.node, text, detail, _FIX))
        elif full_before:
            context.retract(_CAUSE)
        full_before = full
