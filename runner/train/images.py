"""Image samples: synthetic, from a folder with one subfolder a class, or from the datasets library."""

import hashlib
import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from . import hub, tensorfile
from .errors import UsageError, first_line, require
from .group import as_tensor
from .options import Options
from .task import Batch, Samples

_HUB_NAMES = {"cifar10": "uoft-cs/cifar10", "cifar100": "uoft-cs/cifar100"}
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm"}
_SYNTHETIC_COUNT = 50_000
_SYNTHETIC_CLASSES = 10
_SYNTHETIC_STYLES = 8
# Up to this many bytes of pixels stay decoded in memory. Larger sets are decoded for each pass.
_MOST_CACHED = 2**31

Images = tuple[Samples, Samples | None, list[str]]
"""Training samples, held-out ones where the source has its own, and the names of the classes."""


def load_images(options: Options) -> Images:
    samples, separate, classes = _load(options.dataset[0], options, None)
    if options.eval_dataset:
        separate = _load(options.eval_dataset[0], options, classes)[0]
    return samples, separate, classes


def _load(name: str, options: Options, classes: list[str] | None) -> Images:
    folder = Path(name).expanduser()
    if name == "synthetic_image":
        return synthetic_images(options.image_size or 32), None, [*map(str, range(_SYNTHETIC_CLASSES))]
    if name not in _HUB_NAMES and folder.is_dir() and not hub.is_datasets_folder(folder):
        return _from_folder(folder, options.image_size or (224 if options.model == "resnet50" else 32), classes)
    return _from_datasets(_HUB_NAMES.get(name) or (str(folder) if folder.exists() else name), options)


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


def _from_folder(folder: Path, side: int, classes: list[str] | None) -> Images:
    if (folder / "train").is_dir() and classes is None:
        samples, _, classes = _from_folder(folder / "train", side, None)
        held = next((folder / name for name in ("val", "validation", "test") if (folder / name).is_dir()), None)
        return samples, _from_folder(held, side, classes)[0] if held else None, classes
    files = sorted(
        path
        for path in folder.glob("*/**/*")
        if path.suffix.lower() in _SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    )
    names = [path.relative_to(folder).parts[0] for path in files]
    classes = classes or sorted(set(names))
    if not files or len(classes) < 2:
        raise UsageError(f"{folder} needs a subfolder of images for each class, and at least two classes.")
    if unknown := set(names) - set(classes):
        raise UsageError(f"{folder / min(unknown)} is a class that the training images lack.")
    label = {name: index for index, name in enumerate(classes)}
    labels = [label[name] for name in names]
    return _decoded(lambda at: files[at].read_bytes(), lambda at: str(files[at]), labels, side), None, classes


def _from_datasets(name: str, options: Options) -> Images:
    train, held = hub.load_splits(name, options.dataset_config)
    datasets = require("datasets", f"--dataset {name}")
    pictures = [column for column, kind in train.features.items() if isinstance(kind, datasets.Image)]
    # In CIFAR-100, fine_label comes before coarse_label.
    targets = [column for column, kind in train.features.items() if isinstance(kind, datasets.ClassLabel)]
    if not pictures or not targets:
        raise UsageError(f"--dataset {name} needs an image and a class label, but has {', '.join(train.features)}.")

    def samples_of(split: object, title: str) -> Samples | None:
        rows = split.cast_column(pictures[0], datasets.Image(decode=False))  # type: ignore[attr-defined]
        labels = list(rows[targets[0]])
        # Test splits often keep their labels secret, as -1.
        if not labels or any(label is None or label < 0 for label in labels):
            return None

        def read(at: int) -> bytes:
            image = rows[at][pictures[0]]
            return bytes(image["bytes"] or Path(image["path"]).read_bytes())

        return _decoded(read, lambda at: f"{name}, {title} row {at + 1}", labels, options.image_size or 32)

    samples = samples_of(train, "training")
    if samples is None:
        raise UsageError(f"--dataset {name} is empty, or has training rows with no {targets[0]}.")
    return samples, None if held is None else samples_of(held, "held-out"), train.features[targets[0]].names


def _decoded(read: Callable[[int], bytes], place: Callable[[int], str], labels: Sequence[int], side: int) -> Samples:
    """Decodes every image once now, so that a bad one is named before training starts."""
    image_module = require("PIL.Image", "Reading images")
    operations = require("PIL.ImageOps", "Reading images")

    def decode(at: int) -> tuple[bytes, torch.Tensor]:
        try:
            data = read(at)
            image = image_module.open(io.BytesIO(data))
            image.draft("RGB", (side, side))
            image = operations.fit(operations.exif_transpose(image).convert("RGB"), (side, side))
        except Exception as error:
            reason = "unknown format" if isinstance(error, image_module.UnidentifiedImageError) else first_line(error)
            raise UsageError(f"{place(at)} is not a readable image ({reason}). Remove or replace it.") from error
        return hashlib.sha256(data).digest(), as_tensor(bytearray(image.tobytes())).view(side, side, 3)

    count = len(labels)
    cache = torch.empty(count, side, side, 3, dtype=torch.uint8) if count * side**2 * 3 <= _MOST_CACHED else None
    # Of the files, not the pixels: JPEG decoders differ in their last bit.
    checksum = hashlib.sha256(f"{side} {list(labels)}".encode())
    pool = ThreadPoolExecutor(4)
    for first in range(0, count, 256):
        block = range(first, min(count, first + 256))
        for at, (digest, pixels) in zip(block, pool.map(decode, block), strict=True):
            checksum.update(digest)
            if cache is not None:
                cache[at] = pixels
    targets = torch.tensor(labels)

    def load(ids: list[int]) -> Batch:
        pixels = torch.stack([each for _, each in pool.map(decode, ids)]) if cache is None else cache[ids]
        return {"pixel_values": pixels.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)}, targets[ids]

    return Samples(range(count), load, checksum.hexdigest()[:16])
