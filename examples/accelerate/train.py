"""A training loop with Accelerate. It reads torchrun's variables, so it needs no `accelerate config`."""

import argparse
import gc
import itertools

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    # Without a GPU, Accelerate joins the other ranks only when it is told to use the CPU.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(0)
    points = torch.randn(4096, 16)
    loader = DataLoader(TensorDataset(points, points[:, :4].argmax(dim=1)), batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (inputs, labels) in enumerate(itertools.islice(epochs, args.steps), start=1):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        if step % 10 == 0:
            mean = accelerator.reduce(loss.detach(), "mean")
            accelerator.print(f"step {step}/{args.steps} loss {mean.item():.4f}")

    accelerator.save_model(model, "output")
    print(f"rank {accelerator.process_index} of {accelerator.num_processes} is done")
    # Gloo can deadlock if DDP is the last to let go of the process group.
    del model
    accelerator.free_memory()
    gc.collect()
    accelerator.end_training()


if __name__ == "__main__":
    main()
