"""Packages whose build imports torch, so that pip's isolated build of them fails."""

import re
from collections.abc import Iterable

from packaging.utils import canonicalize_name

from ..config.requirements import parse_requirement

_NEED_CUDA = {"flash-attn", "flash-attn-3", "mamba-ssm", "causal-conv1d", "sageattention", "grouped-gemm", "tinycudann"}
_NEED_CUDA |= {"flash-attention", "tiny-cuda-nn", "diff-gaussian-rasterization", "simple-knn", "nvdiffrast"}
_NEED_TORCH = _NEED_CUDA | {"torch-scatter", "torch-sparse", "torch-cluster", "torch-spline-conv", "apex", "mmcv"}
_NEED_TORCH |= {"detectron2", "pytorch3d", "natten", "transformer-engine-torch"}


def extension_name(line: str) -> str | None:
    """The package's name, if the line is known to build one. Any other is found out when its build fails."""
    if ".whl" in line:
        return None
    # A bare address or path ends in the name.
    last = re.split(r"[@#]|\.git\b", line.rstrip("/").partition("#")[0].rpartition("/")[2])[0]
    name = requirement.name if (requirement := parse_requirement(line)) else canonicalize_name(last)
    return name if name in _NEED_TORCH else None


def needs_cuda(line: str) -> bool:
    return extension_name(line) in _NEED_CUDA


def extension_notes(lines: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(filter(None, map(extension_name, lines))))
    notes = [f"Built last, against the installed torch: {', '.join(names)}."] if names else []
    if for_cuda := [name for name in names if name in _NEED_CUDA]:
        notes.append(f"{', '.join(for_cuda)}: left out if torch is a CPU build; else each node needs the CUDA toolkit.")
    return notes
