"""This rank's device and memory, and the choices that depend on every rank's device."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from .errors import TrainError, UsageError, first_line

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Left free beside torch's allocator: for CUDA's own libraries, and where memory is unified for the whole system.
_SPARE_ON_A_CARD = 2**28
_SPARE_PART_OF_UNIFIED = 0.1


@dataclass(frozen=True)
class Abilities:
    gpu: bool
    nccl: bool
    bf16: bool
    nccl_version: str = ""


def own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UsageError(f"This node has more ranks than its {count} GPUs. Set nproc to at most {count}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def abilities(device: torch.device) -> Abilities:
    if device.type != "cuda":
        return Abilities(gpu=False, nccl=False, bf16=False)
    # is_bf16_supported() also counts emulation, which is slower than fp16.
    bf16 = torch.cuda.get_device_capability(device)[0] >= 8
    if not torch.distributed.is_nccl_available():
        return Abilities(gpu=True, nccl=False, bf16=bf16)
    return Abilities(gpu=True, nccl=True, bf16=bf16, nccl_version=".".join(map(str, torch.cuda.nccl.version())))


def nccl_mismatch(ranks: list[Abilities]) -> str | None:
    """Names two ranks whose NCCL versions differ. NCCL refuses any difference at all."""
    if not all(able.nccl for able in ranks):
        return None
    first = ranks[0].nccl_version
    other = next((rank for rank, able in enumerate(ranks) if able.nccl_version != first), None)
    return None if other is None else f"rank 0 has NCCL {first} and rank {other} has {ranks[other].nccl_version}"


def choose_backend(asked: str, ranks: list[Abilities]) -> str:
    lacking = [rank for rank, able in enumerate(ranks) if not able.nccl]
    if asked == "nccl" and lacking:
        raise UsageError(f"--backend nccl needs a GPU and NCCL, which rank {lacking[0]} lacks. Use gloo.")
    mismatch = nccl_mismatch(ranks)
    if asked == "nccl" and mismatch:
        raise UsageError(f"--backend nccl needs one version, but {mismatch}. Install one torch build, or use gloo.")
    return "gloo" if lacking or mismatch or asked == "gloo" else "nccl"


def choose_precision(asked: str, ranks: list[Abilities]) -> str:
    if asked == "auto":
        if not all(able.gpu for able in ranks):
            return "fp32"
        return "bf16" if all(able.bf16 for able in ranks) else "fp16"
    for rank, able in enumerate(ranks):
        if (asked == "bf16" and able.gpu and not able.bf16) or (asked == "fp16" and not able.gpu):
            device = "GPU" if able.gpu else "CPU"
            raise UsageError(f"The {device} of rank {rank} cannot train in {asked}. Use --precision auto.")
    return asked


def first_pass_size(most: int, free: int | None, everyones: list[int | None]) -> int:
    """The card with most room gets `most` samples a pass, and the others a part by their free memory."""
    if free is None:
        return most
    return max(1, round(most * free / max(1, *(room or 0 for room in everyones))))


def free_memory(device: torch.device) -> int | None:
    """Bytes that tensors may still take on a GPU. None for a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if torch.cuda.get_device_properties(device).is_integrated:
        # CUDA counts the page cache as taken, although the kernel would give it up.
        return max(0, (free_main_memory() or free) - int(total * _SPARE_PART_OF_UNIFIED))
    return max(0, int(free) - _SPARE_ON_A_CARD)


def cap_allocator(device: torch.device) -> None:
    """Make torch raise its out-of-memory error once the memory that is free now is taken.

    Left alone, WSL2 would spill into main memory and crawl, and a machine with unified memory would hang.
    """
    if (free := free_memory(device)) is not None:
        _, total = torch.cuda.mem_get_info(device)
        fraction = (torch.cuda.memory_reserved(device) + free) / total
        torch.cuda.set_per_process_memory_fraction(min(1.0, fraction), device)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.max_memory_allocated(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def wait_for_device(device: torch.device) -> None:
    """Wait for queued computation, though not for NCCL's own stream, so that a clock can be read."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = None if precision == "fp32" else DTYPES[precision]
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


@contextmanager
def must_fit(message: str) -> Iterator[None]:
    """Turn running out of memory into an error with this message."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainError(f"{message} ({first_line(error)})") from error


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    # The last is all that oneDNN says when it cannot allocate.
    signs = r"out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc|could not create a primitive$"
    return re.search(signs, str(error)) is not None


def free_main_memory(with_swap: bool = False) -> int | None:
    """Bytes that this process may still take, within its control groups' limits. None on systems other than Linux."""
    try:
        machine = _figures(PROC / "meminfo")
    except OSError:
        return None
    free = 1024 * (machine["MemAvailable"] + (machine["SwapFree"] if with_swap else 0))
    return max(0, min([free, *_room_in_control_groups()]))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE)}


def _room_in_control_groups() -> Iterator[int]:
    """What each limit leaves, as set by Docker or systemd. The page cache does not count as taken."""
    membership = PROC / "self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, taken = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        own = Path(name.lstrip("/"))
        for folder in (CGROUPS / controllers / each for each in (own, *own.parents)):
            # A group with no limit has no such file, or "max" in it.
            with suppress(OSError, ValueError, KeyError):
                yield int((folder / limit).read_text()) - _figures(folder / "memory.stat")[taken]
