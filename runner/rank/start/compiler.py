"""Keeps torch from needing a C compiler on a node that has none."""

import os
import shutil
import sysconfig


def avoid_missing_compiler() -> None:
    """Turn off torch's Triton kernels for ordinary operations where they cannot be built. Call before importing torch.

    Since 2.13, torch builds some on first use, which takes a C compiler and Python's headers.
    """
    compiler = any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]))
    headers = os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h"))
    if not (compiler and headers):
        os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
