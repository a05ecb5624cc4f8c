"""What this Python's torch is. As a program it imports torch, asks the CUDA driver too, and prints the result."""

import importlib.util
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

MARKER = "rankdeck-torch:"


def collect() -> dict[str, str]:
    """Facts about the torch that is already imported. `agent.facts.installed_torch` describes them.

    It stays away from the CUDA driver, since ranks may be forked from this process.
    """
    facts = {"python": ".".join(map(str, sys.version_info[:3]))}
    torch: Any = sys.modules.get("torch")
    if not torch:
        return facts
    questions: dict[str, Callable[[], object]] = {
        "torch": lambda: torch.__version__,
        "cuda": lambda: torch.version.cuda,
        "hip": lambda: torch.version.hip,
        "architectures": lambda: torch.version.cuda and torch._C._cuda_getArchFlags(),
        "nccl": lambda: torch.version.cuda and ".".join(map(str, torch.cuda.nccl.version()[:3])),
        "nccl_library": lambda: torch.version.cuda and _nccl_library(),
        "nccl_loaded": lambda: "nccl_library" in facts and _nccl_version_of(facts["nccl_library"]),
        "nccl_packages": lambda: torch.version.cuda and _nccl_packages(),
    }
    unanswered = []
    for name, question in questions.items():
        try:
            if answer := question():
                facts[name] = str(answer)
        except Exception as error:
            unanswered.append(f"Asking for `{name}` raised {type(error).__name__}: {str(error)[:200]}")
    return {**facts, "unanswered": "\n".join(unanswered)} if unanswered else facts


def _nccl_library() -> str | None:
    with open("/proc/self/maps") as maps:
        return next((line.split(maxsplit=5)[5].strip() for line in maps if "/libnccl.so" in line), None)


def _nccl_version_of(library: str) -> str:
    """Ask the library for its version. Some releases of torch report the one they were built with instead."""
    import ctypes

    code = ctypes.c_int()
    ctypes.CDLL(library).ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def _nccl_packages() -> str:
    names = (name for folder in sys.path if os.path.isdir(folder) for name in os.listdir(folder))
    found = {name for name in names if name.startswith("nvidia_nccl_") and name.endswith(".dist-info")}
    return " ".join(sorted(name.removesuffix(".dist-info") for name in found))


def _probe() -> dict[str, str]:
    if not importlib.util.find_spec("torch"):
        return collect()
    try:
        torch = importlib.import_module("torch")
        importlib.import_module("torch.distributed")
    except Exception as error:
        return {"import_error": "".join(traceback.format_exception_only(error)).strip()[-1000:]}
    facts = collect()
    if "cuda" in facts:
        # This starts the driver but creates no context, so it takes no memory from a run that is training.
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            if not torch.cuda.is_available():
                facts["cuda_error"] = str(complaints[0].message)[:500] if complaints else "torch finds no GPU"
    return facts


if __name__ == "__main__":
    print(f"\n{MARKER}{json.dumps(_probe())}", flush=True)
    # Tearing torch down takes a quarter as long as importing it.
    os._exit(0)
