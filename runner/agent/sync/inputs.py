"""Where a job's `inputs` lie on a machine, be it a node or the operator's."""

import hashlib
import os
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..base import places
from . import files
from .receive import Origin, is_origin
from .store import Known, Store

CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "XDG_CACHE_HOME")
Base = Literal["workdir", "hub", "datasets"]
"""Where a relative path starts: the project's folder, or one of Hugging Face's two caches."""


@dataclass(frozen=True)
class Place:
    """Files go into `root`. `store` holds the manifest and half-sent files; by default it is in `root`."""

    root: str
    store: str = ""


def resolve(base: Base, path: str, workdir: str, env: Mapping[str, str]) -> str:
    """The absolute form of `path`, where `env` are the variables that a script has beyond this process's."""
    env = {**os.environ, **env}
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    start = {
        "workdir": ".",
        "hub": env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub",
        "datasets": env.get("HF_DATASETS_CACHE") or f"{home}/datasets",
    }[base]
    # huggingface_hub expands variables in these. The datasets library does not.
    if base == "hub":
        start = string.Template(start).safe_substitute(env)
    return str(places.expand(workdir) / os.path.expanduser(start) / os.path.expanduser(path))


def exists(base: Base, path: str, workdir: str, env: dict[str, str]) -> bool:
    return os.path.exists(resolve(base, path, workdir, env))


def locate(base: Base, path: str, workdir: str, env: dict[str, str], is_folder: bool, origin: Origin) -> Place | None:
    """Where to send an input. None if this node reads the operator's own copy."""
    target = resolve(base, path, workdir, env)
    if os.path.islink(target):
        known = Store(workdir).read_manifest().files.get(path)
        # An earlier sync sent the link itself. What it points to takes its place.
        if known and known.written and known.content == files.LINK + os.readlink(target):
            os.unlink(target)
    place = _place(target, is_folder)
    return None if is_origin(place.root, origin) else place


def _place(target: str, is_folder: bool) -> Place:
    """Choose the root and the store for the input at `target`.

    The store lies outside the input, where no data loader trips over it, but on its disk, so that files can be renamed.
    """
    root = Path(os.path.realpath(target if is_folder else os.path.dirname(target)))
    key = hashlib.sha256(os.fsencode(root if is_folder else root / os.path.basename(target))).hexdigest()[:32]
    existing, usual = places.nearest_existing(root), places.inputs_folder()
    disk = existing.stat().st_dev
    if places.nearest_existing(usual).stat().st_dev != disk:
        for folder in reversed((existing, *existing.parents)):
            if folder.stat().st_dev == disk and os.access(folder, os.W_OK):
                return Place(str(root), str(folder / files.STORE / "inputs" / key))
    return Place(str(root), str(usual / key))


def delivered(workdir: str, paths: Iterable[str]) -> dict[str, Known]:
    """The files that were sent as the inputs at `paths`, by their path from `workdir`."""
    found = {}
    for path in paths:
        is_folder = os.path.isdir(target := f"{workdir}/{path}")
        place, folder = _place(target, is_folder), path if is_folder else files.parent(path)
        for name, known in Store(place.root, place.store).read_manifest().files.items():
            found[os.path.join(folder, name)] = known
    return found


def for_container(inputs: Iterable[str], workdir: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The paths to mount and the variables to set, for a container to see `inputs` where its node has them."""
    mounts, settings = [], {}
    for name in inputs:
        if name.startswith(files.HUB):
            settings["HF_HUB_CACHE"] = resolve("hub", "", workdir, env)
            settings["HF_DATASETS_CACHE"] = resolve("datasets", "", workdir, env)
        elif os.path.exists(path := os.path.normpath(resolve("workdir", name, workdir, env))):
            # A link in the workdir comes with the workdir, but what it points to does not.
            in_workdir = Path(path).is_relative_to(workdir)
            mounts.append(os.path.realpath(path) if in_workdir else path)
    outside = [path for path in (*mounts, *settings.values()) if not Path(path).is_relative_to(workdir)]
    return list(dict.fromkeys(outside)), settings
