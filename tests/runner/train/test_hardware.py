"""Choices that depend on the GPUs, on stand-ins that answer as CUDA and the kernel do."""

from types import SimpleNamespace

import pytest
import torch

from rankdeck.runner.train import hardware
from rankdeck.runner.train.errors import UsageError
from tests.runner.train import faults
from tests.runner.train.ranks import TINY_CNN, train

GIB = 2**30


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes a file of a machine with 100 GiB available."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    monkeypatch.setattr(hardware, "PROC", tmp_path / "proc")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path / "cgroup")
    write("proc/meminfo", f"MemFree:  1024 kB\nMemAvailable:   {100 * 2**20} kB\nSwapFree: {2**20} kB\n")
    return write


@pytest.mark.parametrize(
    ("unified", "free", "total", "allowed"),
    [(False, 10, 16, 10.75), (True, 2, 120, 89)],
    ids=["a card that Windows also uses", "unified memory that the page cache fills"],
)
def test_the_allocator_is_capped_from_free_memory(system, monkeypatch, unified, free, total, allowed):
    caps = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, total * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=unified))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda part, _: caps.append(part * total))
    hardware.cap_allocator(torch.device("cpu"))
    hardware.cap_allocator(torch.device("cuda", 0))
    assert caps == [pytest.approx(allowed)]


def test_main_memory_is_the_least_that_any_control_group_leaves(system):
    assert (hardware.free_main_memory(), hardware.free_main_memory(with_swap=True)) == (100 * GIB, 101 * GIB)
    system("proc/self/cgroup", "3:cpu:/\n0::/outer/inner\n")
    system("cgroup/outer/inner/memory.max", "max\n")
    system("cgroup/outer/memory.max", f"{8 * GIB}\n")
    system("cgroup/outer/memory.stat", f"anon {GIB}\nfile {6 * GIB}\n")
    assert hardware.free_main_memory() == 7 * GIB
    system("proc/self/cgroup", "4:memory:/job\n")
    system("cgroup/memory/job/memory.limit_in_bytes", f"{4 * GIB}\n")
    system("cgroup/memory/job/memory.stat", f"total_rss {GIB}\n")
    assert hardware.free_main_memory() == 3 * GIB


def test_unlike_nccl_versions_fall_back_to_gloo_and_say_so(nodes):
    log = train(nodes[:2], *TINY_CNN, "--max-steps", 1, prepare=faults.unlike_nccl_versions).log()
    assert "warning: rank 0 has NCCL 2.29.3 and rank 1 has 2.29.7, so the ranks use Gloo" in log
    assert "2 ranks over gloo" in log


def test_unlike_nccl_versions_refuse_only_nccl():
    ranks = [hardware.Abilities(True, True, True, version) for version in ("2.29.3", "2.29.7")]
    assert hardware.choose_backend("gloo", ranks) == "gloo"
    with pytest.raises(UsageError, match=r"rank 1 has 2\.29\.7"):
        hardware.choose_backend("nccl", ranks)
