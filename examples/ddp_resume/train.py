"""Plain DDP that carries on from the newest checkpoint on any node. The nodes need no shared disk."""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = Path("checkpoints/latest.pt")


def save(state: dict[str, Any]) -> None:
    """Every node keeps a copy, so any node may be lost. A crash while saving leaves the one before."""
    if os.environ["LOCAL_RANK"] == "0":
        CHECKPOINT.parent.mkdir(exist_ok=True)
        partial = CHECKPOINT.with_suffix(f".{dist.get_rank()}.partial")
        torch.save(state, partial)
        partial.replace(CHECKPOINT)


def load_newest() -> dict[str, Any] | None:
    """Nodes may hold different steps, or none, so the rank with the newest sends it to the others."""
    state = torch.load(CHECKPOINT, map_location="cpu", weights_only=True) if CHECKPOINT.exists() else None
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, state["step"] if state else 0)
    shared = [state]
    dist.broadcast_object_list(shared, src=steps.index(max(steps)))
    return shared[0]


def batch(step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Depends only on the step and the rank, so a resumed run sees the data that it would have seen."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(64, 16, generator=generator).to(device)
    return inputs, inputs[:, :4].argmax(dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=100)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    done = 0
    if state := load_newest():
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        print(f"resumed after step {done}")

    parallel = DistributedDataParallel(model)
    for step in range(done + 1, args.steps + 1):
        inputs, labels = batch(step, device)
        loss = nn.functional.cross_entropy(parallel(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % args.save_every == 0 or step == args.steps:
            save({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()})
            if dist.get_rank() == 0:
                print(f"step {step}/{args.steps} loss {loss.item():.4f}")
    # Gloo can deadlock if DDP is the last to let go of the process group.
    del parallel
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
