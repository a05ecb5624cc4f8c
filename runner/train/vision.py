"""The image models."""

import json
from pathlib import Path

import torch
from torch import nn

from . import tensorfile
from .errors import require
from .group import RankGroup
from .images import load_images
from .options import Options
from .task import Task, hold_out


class SimpleCNN(nn.Module):
    """A small classifier. With no dropout or batch norm, its loss does not depend on how a batch is split."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, 2 * width, 3, padding=1)
        self.hidden = nn.Linear(2 * width * 8 * 8, 16 * width)
        self.head = nn.Linear(16 * width, classes)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        features = pixel_values.contiguous(memory_format=torch.channels_last)
        for conv in (self.conv1, self.conv2):
            features = nn.functional.max_pool2d(conv(features), 2).relu()
        if features.shape[-2:] != (8, 8):
            features = nn.functional.adaptive_avg_pool2d(features, 8)
        logits: torch.Tensor = self.head(self.hidden(features.flatten(1)).relu())
        return logits


def image_task(options: Options, group: RankGroup) -> Task:
    samples, separate, classes = load_images(options)
    train, held_out = hold_out(samples, separate, options)
    if options.model == "resnet50":
        transformers = require("transformers", "--model resnet50")
        transformers.logging.disable_progress_bar()
        # The configuration's defaults are ResNet-50.
        config = transformers.ResNetConfig(
            id2label=dict(enumerate(classes)), label2id={name: label for label, name in enumerate(classes)}
        )
        resnet = transformers.ResNetForImageClassification(config).to(group.device)
        return Task(resnet, "resnet50", train, held_out, resnet.save_pretrained)
    width = options.width or 32
    model = SimpleCNN(len(classes), width).to(group.device)

    def export(folder: Path) -> None:
        with (folder / "model.safetensors").open("wb") as file:
            tensorfile.write(file, model.state_dict(), {"format": "pt"})
        description = {"format": 1, "model": "simple_cnn", "width": width, "classes": classes}
        (folder / "config.json").write_text(json.dumps(description, indent=2) + "\n")

    return Task(model, f"simple_cnn of width {width}", train, held_out, export)
