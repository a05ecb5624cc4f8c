"""Lightning fits a small network to generated data. Nothing is downloaded."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.layers(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    lightning.seed_everything(0)
    inputs = torch.randn(1024, 8)
    batches = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32)
    # Lightning does not ask torchrun how many nodes there are, so cluster.toml passes the counts.
    trainer = lightning.Trainer(
        num_nodes=args.nodes,
        devices=args.devices,
        strategy="ddp",
        max_steps=args.steps,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Regression(), batches)
    trainer.save_checkpoint("output/model.ckpt")
    print(f"rank {trainer.global_rank} of {trainer.world_size} is done")


if __name__ == "__main__":
    main()
