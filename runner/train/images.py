"""The image models and their samples: synthetic, from a folder of classes, or from the datasets library."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import records, tensorfile
from .errors import UsageError, first_line, require
from .group import RankGroup, as_tensor
from .options import IMAGE_DATASETS, Options
from .task import Batch, Samples, Task, hold_out

_HUB_NAMES = {"cifar10": "uoft-cs/cifar10", "cifar100": "uoft-cs/cifar100"}
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm"}
_HELD_OUT_FOLDERS = ("val", "validation", "test")
_SYNTHETIC_COUNT = 50_000
_SYNTHETIC_CLASSES = 10
_SYNTHETIC_STYLES = 8
# Up to this many bytes of pixels stay decoded in memory. Larger sets are decoded for each pass.
_MOST_CACHED = 2**31
# Cached images up to this side are gathered in less time than it takes to hand them to a worker.
_LARGEST_QUICK_SIDE = 64
_MOST_WORKERS = 8

Images = tuple[Samples, Samples | None, list[str]]
"""Training samples, held-out ones where the source has its own, and the names of the classes."""


@dataclass(frozen=True)
class _Split:
    title: str
    classes: list[str]
    decode: Callable[[], Samples]


def load_images(options: Options) -> Images:
    name = options.dataset[0]
    side = options.image_size or (224 if options.model == "resnet50" and _image_folder(name) else 32)
    train, held = _splits(name, options, side)
    if options.eval_dataset:
        whole, part = _splits(options.eval_dataset[0], options, side)
        held = part or whole
    if len(train.classes) < 2:
        raise UsageError(f"{train.title} needs at least two classes, but has only {', '.join(train.classes)}.")
    if held and held.classes != train.classes and (unknown := set(held.classes) - set(train.classes)):
        raise UsageError(f"{held.title} has the class {min(unknown)}, which the training images lack.")
    return train.decode(), _renumbered(held, train.classes) if held else None, train.classes


def _renumbered(split: _Split, classes: list[str]) -> Samples:
    """The samples, labelled by the numbers of `classes`. Their source may lack a class, or order them otherwise."""
    samples = split.decode()
    if split.classes == classes:
        return samples
    numbers = torch.tensor([classes.index(name) for name in split.classes])

    def load(ids: list[int]) -> Batch:
        inputs, labels = samples.load(ids)
        return inputs, numbers[labels]

    return replace(samples, load=load)


def _image_folder(name: str) -> Path | None:
    folder = Path(name).expanduser()
    return folder if name not in IMAGE_DATASETS and folder.is_dir() and not records.is_datasets_folder(folder) else None


def _splits(name: str, options: Options, side: int) -> tuple[_Split, _Split | None]:
    """The training images of a source, and its held-out ones if it has any."""
    if name == "synthetic_image":
        return _Split(name, [*map(str, range(_SYNTHETIC_CLASSES))], lambda: synthetic_images(side)), None
    if folder := _image_folder(name):
        if not _holds_splits(folder):
            return _from_folder(folder, side), None
        held = next((folder / each for each in _HELD_OUT_FOLDERS if (folder / each).is_dir()), None)
        return _from_folder(folder / "train", side), _from_folder(held, side) if held else None
    path = Path(name).expanduser()
    return _from_datasets(_HUB_NAMES.get(name) or (str(path) if path.exists() else name), options, side)


def synthetic_images(side: int) -> Samples:
    """A coarse pattern of its class under heavy noise. Made of integers, which all machines draw alike."""
    generator = torch.Generator().manual_seed(0)
    kinds = _SYNTHETIC_CLASSES * _SYNTHETIC_STYLES
    cell = torch.arange(side) * 4 // side
    by_class = torch.randint(-8, 9, (_SYNTHETIC_CLASSES, 4, 4, 3), generator=generator)
    by_style = torch.randint(-20, 21, (kinds, 4, 4, 3), generator=generator)
    patterns = (by_class.repeat(_SYNTHETIC_STYLES, 1, 1, 1) + by_style)[:, cell][:, :, cell].flatten(1) / 64
    noise = torch.randint(-128, 129, (2**20 + patterns.shape[1],), generator=generator) / 64
    windows = noise.unfold(0, patterns.shape[1], 1)
    kind = torch.randint(kinds, (_SYNTHETIC_COUNT,), generator=generator)
    start = torch.randint(2**20, (_SYNTHETIC_COUNT,), generator=generator)

    def load(ids: list[int]) -> Batch:
        chosen = torch.tensor(ids)
        pixels = windows[start[chosen]].add_(patterns[kind[chosen]]).view(-1, side, side, 3)
        return {"pixel_values": pixels.permute(0, 3, 1, 2)}, kind[chosen] % _SYNTHETIC_CLASSES

    return Samples(range(_SYNTHETIC_COUNT), load, tensorfile.digest(patterns, kind, start))


def _holds_splits(folder: Path) -> bool:
    """Whether train/ is the training split, and not the class of railway trains."""
    signs = (path for pattern in ("train/[!.]*", "val*", "test*") for path in folder.glob(pattern))
    return (folder / "train").is_dir() and any(path.is_dir() for path in signs)


def _from_folder(folder: Path, side: int) -> _Split:
    files = sorted(
        path
        for path in folder.glob("*/**/*")
        if path.suffix.lower() in _SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    )
    if not files:
        raise UsageError(f"{folder} needs a subfolder of images for each class.")
    names = [path.relative_to(folder).parts[0] for path in files]
    label = {name: index for index, name in enumerate(sorted(set(names)))}
    labels = [label[name] for name in names]
    decode = partial(_decoded, lambda at: files[at].read_bytes(), lambda at: str(files[at]), labels, side)
    return _Split(str(folder), list(label), decode)


def _from_datasets(name: str, options: Options, side: int) -> tuple[_Split, _Split | None]:
    train, held = records.load_splits(name, options.dataset_config)
    datasets = require("datasets", f"--dataset {name}")
    pictures = [column for column, kind in train.features.items() if isinstance(kind, datasets.Image)]
    # In CIFAR-100, fine_label comes before coarse_label.
    targets = [column for column, kind in train.features.items() if isinstance(kind, datasets.ClassLabel)]
    if not pictures or not targets:
        raise UsageError(f"--dataset {name} needs an image and a class label, but has {', '.join(train.features)}.")

    def split_of(rows: Any, title: str) -> _Split | None:
        rows = rows.cast_column(pictures[0], datasets.Image(decode=False))
        labels = list(rows[targets[0]])
        # Test splits often keep their labels secret, as -1.
        if not labels or any(label is None or label < 0 for label in labels):
            return None

        def read(at: int) -> bytes:
            image = rows[at][pictures[0]]
            return bytes(image["bytes"] or Path(image["path"]).read_bytes())

        decode = partial(_decoded, read, lambda at: f"{name}, {title} row {at + 1}", labels, side)
        return _Split(name, rows.features[targets[0]].names, decode)

    training = split_of(train, "training")
    if training is None:
        raise UsageError(f"--dataset {name} is empty, or has training rows with no {targets[0]}.")
    return training, None if held is None else split_of(held, "held-out")


def _decoded(read: Callable[[int], bytes], place: Callable[[int], str], labels: Sequence[int], side: int) -> Samples:
    """Decodes every image once now, so that a bad one is named before training starts."""
    image_module = require("PIL.Image", "Reading images")
    operations = require("PIL.ImageOps", "Reading images")

    def decode(at: int) -> tuple[bytes, torch.Tensor]:
        try:
            data = read(at)
            image = image_module.open(io.BytesIO(data))
            image.draft("RGB", (side, side))
            image = operations.exif_transpose(image)
            if image.mode.startswith("I;16"):
                # convert() would clip 16-bit greys at 255, which leaves them white.
                image = image.convert("I").point(lambda grey: grey / 256)
            image = operations.fit(image.convert("RGB"), (side, side))
        except Exception as error:
            reason = "unknown format" if isinstance(error, image_module.UnidentifiedImageError) else first_line(error)
            raise UsageError(f"{place(at)} is not a readable image ({reason}). Remove or replace it.") from error
        return hashlib.sha256(data).digest(), as_tensor(bytearray(image.tobytes())).view(side, side, 3)

    count = len(labels)
    cache = torch.empty(count, side, side, 3, dtype=torch.uint8) if count * side**2 * 3 <= _MOST_CACHED else None
    # Of the files, not the pixels: JPEG decoders differ in their last bit.
    checksum = hashlib.sha256(f"{side} {list(labels)}".encode())
    pool = ThreadPoolExecutor(min(_MOST_WORKERS, os.cpu_count() or 1))
    for first in range(0, count, 256):
        block = range(first, min(count, first + 256))
        for at, (digest, pixels) in zip(block, pool.map(decode, block), strict=True):
            checksum.update(digest)
            if cache is not None:
                cache[at] = pixels
    targets = torch.tensor(labels)

    fingerprint = checksum.hexdigest()[:16]
    if cache is not None and side <= _LARGEST_QUICK_SIDE:
        quick = cache
        return Samples(range(count), lambda ids: _batch(_scaled(quick[ids]), targets[ids]), fingerprint)
    loader = _Loader(pool, lambda at: _scaled(decode(at)[1] if cache is None else cache[at]))
    return Samples(
        range(count), lambda ids: _batch(loader.take(ids), targets[ids]), fingerprint, read_ahead=loader.read_ahead
    )


def _scaled(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.float().div_(127.5).sub_(1)


def _batch(pixels: torch.Tensor, labels: torch.Tensor) -> Batch:
    return {"pixel_values": pixels.permute(0, 3, 1, 2)}, labels


class _Loader:
    """Prepares images in worker threads, which run side by side because Pillow and torch release Python's lock."""

    def __init__(self, pool: ThreadPoolExecutor, prepare: Callable[[int], torch.Tensor]) -> None:
        self._pool, self._prepare = pool, prepare
        self._begun: dict[int, Future[torch.Tensor]] = {}

    def read_ahead(self, ids: list[int]) -> None:
        """Begin on these images, in order, and forget all others."""
        wanted = dict.fromkeys(ids)
        for at in self._begun.keys() - wanted.keys():
            self._begun.pop(at).cancel()
        self._begun |= {at: self._pool.submit(self._prepare, at) for at in wanted if at not in self._begun}

    def take(self, ids: list[int]) -> torch.Tensor:
        futures = [self._begun.get(at) or self._pool.submit(self._prepare, at) for at in ids]
        return torch.stack([each.result() for each in futures])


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
