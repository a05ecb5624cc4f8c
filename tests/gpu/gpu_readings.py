"""What rankdeck reads through NVML is what nvidia-smi shows."""

import shutil
import subprocess

import pytest

from rankdeck.runner.agent.machine import gpus

MIB = 1 << 20
FIELDS = "index,uuid,name,driver_version,compute_cap,memory.total,memory.used,temperature.gpu"


def test_each_gpu_reads_as_in_nvidia_smi(device):
    if device != "cuda":
        pytest.skip("there is no driver to ask")
    program = shutil.which("nvidia-smi") or "/usr/lib/wsl/lib/nvidia-smi"
    table = subprocess.check_output([program, f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits"], text=True)
    for gpu, row in zip(gpus.Gpus().read(), table.splitlines(), strict=True):
        *names, total, used, temperature = row.split(", ")
        assert gpu.error is None
        assert [str(gpu.index), gpu.uuid, gpu.name, gpus.driver().version, "{}.{}".format(*gpu.capability)] == names
        assert_near(gpu.memory_total, total, unit=MIB, within=1)
        assert_near(gpu.memory_used, used, unit=MIB, within=200)
        assert_near(gpu.temperature, temperature, unit=1, within=5)


def assert_near(reading, shown, unit, within):
    if shown.isdecimal():
        assert reading / unit == pytest.approx(int(shown), abs=within)
    else:
        assert reading is None, f"nvidia-smi shows {shown}"
