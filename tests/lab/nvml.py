"""A stand-in libnvidia-ml.so.1, so that the real pynvml can be tested without a GPU."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

PROFILES = ("desktop", "laptop", "wsl2", "failing-driver", "server", "pascal")


@functools.cache
def library():
    folder = tempfile.mkdtemp(prefix="rankdeck-nvml-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, "libnvidia-ml.so.1")
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", path, source, "-lm"], check=True)
    return path


def environment(profile, state_file="", machine="local", folder=None):
    """Variables to add to a process's environment. `machine` sets the GPUs' UUIDs apart."""
    assert profile in PROFILES, f"{profile!r} is not one of {PROFILES}"
    return {
        "LD_LIBRARY_PATH": str(folder or library().parent),
        "STAND_IN_NVML_PROFILE": profile,
        "STAND_IN_NVML_MACHINE": machine,
        "STAND_IN_NVML_STATE": str(state_file),
    }


def write_state(path, compute=(), graphics=(), lost=()):
    """Set what the GPUs report from now on: processes as (gpu, pid, bytes), and lost GPUs by index."""
    lines = [f"compute {gpu} {pid} {size}\n" for gpu, pid, size in compute]
    lines += [f"graphics {gpu} {pid} {size}\n" for gpu, pid, size in graphics]
    lines += [f"lost {gpu} 0 0\n" for gpu in lost]
    draft = Path(f"{path}.new")
    draft.write_text("".join(lines))
    draft.replace(path)
