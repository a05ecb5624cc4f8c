"""FSDP: each rank holds only its share of the weights, gradients and optimiser state. Needs torch 2.6 or later."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (world_size,))

    # FSDP does not broadcast the first weights, so all ranks must build the same ones.
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, 128), nn.ReLU()) for width in (16, 128, 128)]
    model = nn.Sequential(*blocks, nn.Linear(128, 4))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    held = sum(weights.to_local().numel() for weights in model.parameters())
    print(f"rank {rank} of {world_size} holds {held} of {sum(map(torch.numel, model.parameters()))} weights")

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    torch.manual_seed(1 + rank)
    for step in range(1, args.steps + 1):
        inputs = torch.randn(64, 16, device=device)
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and rank == 0:
            print(f"step {step}/{args.steps} loss {loss.item():.4f}")

    # torch.distributed.checkpoint would need a shared disk to load. Gathering takes all ranks, and one saves.
    whole = {name: shard.full_tensor().cpu() for name, shard in model.state_dict().items()}
    if rank == 0:
        Path("output").mkdir(exist_ok=True)
        torch.save(whole, "output/model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
