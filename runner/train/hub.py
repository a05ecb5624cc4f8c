"""Data that the datasets library loads, by name or from one of its folders."""

from pathlib import Path
from typing import Any

from .errors import UsageError, first_line, require


def is_datasets_folder(folder: Path) -> bool:
    saved = any((folder / name).exists() for name in ("dataset_dict.json", "dataset_info.json"))
    return saved or any(any(folder.glob(f"{'*/' * depth}*.parquet")) for depth in (0, 1))


def must_exist(name: str) -> None:
    if not Path(name).expanduser().exists():
        raise UsageError(f"{name} does not exist in {Path.cwd()}. Check the path, on every node.")


def load_splits(name: str, config: str | None) -> tuple[Any, Any]:
    """The training split, and the held-out one or None."""
    if name.startswith(("/", ".", "~")) or name.endswith(("/", ".parquet")) or name.count("/") > 1:
        must_exist(name)
    datasets = require("datasets", f"--dataset {name}")
    datasets.disable_progress_bars()
    saved = any((Path(name) / marker).exists() for marker in ("dataset_dict.json", "state.json"))
    try:
        if name.endswith(".parquet"):
            loaded = datasets.load_dataset("parquet", data_files=name)
        else:
            loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, config)
    except Exception as error:
        raise UsageError(
            f"--dataset {name} is no text file or image folder here, and datasets cannot load it: {first_line(error)}"
        ) from error
    if not isinstance(loaded, dict):
        return loaded, None
    if len(loaded) == 1:
        return next(iter(loaded.values())), None
    if "train" not in loaded:
        raise UsageError(f"--dataset {name} has no split named train, only {', '.join(loaded)}.")
    return loaded["train"], next((loaded[each] for each in ("validation", "test") if each in loaded), None)
